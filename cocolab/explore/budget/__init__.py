"""`fit`: pruning to a budget of time, on this machine or on another device."""
