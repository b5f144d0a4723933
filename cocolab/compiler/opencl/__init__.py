"""The last stages for target="opencl": from an optimised graph to launches on a device."""
