# Builds a shared library and an example program for each network in this folder.
#
#     make                              all of them
#     make libNAME.so NAME_example      one network's
#     make CC=aarch64-linux-gnu-gcc     for 64-bit ARM, on a PC

COCOLAB_NETWORKS := $(filter \
    $(patsubst %_kernels.o,%,$(wildcard *_kernels.o)),$(basename $(wildcard *.weights)))
COCOLAB_LIBRARIES := $(COCOLAB_NETWORKS:%=lib%.so)
COCOLAB_EXAMPLES := $(COCOLAB_NETWORKS:%=%_example)
COCOLAB_CC = $(CC) -O2 -pthread $(CPPFLAGS) $(CFLAGS)

.PHONY: all clean
all: $(COCOLAB_LIBRARIES) $(COCOLAB_EXAMPLES)

$(COCOLAB_LIBRARIES): lib%.so: %.c %_kernels.o %.h
	$(COCOLAB_CC) -fPIC -shared -Wl,-soname,$@ $(filter-out -static,$(LDFLAGS)) $(filter-out %.h,$^) -o $@

# An example holds its own copy of the code, so that it runs wherever it is copied to.
$(COCOLAB_EXAMPLES): %_example: %_example.c %.c %_kernels.o %.h
	$(COCOLAB_CC) $(LDFLAGS) $(filter-out %.h,$^) -o $@

clean:
	$(RM) $(COCOLAB_LIBRARIES) $(COCOLAB_EXAMPLES)
