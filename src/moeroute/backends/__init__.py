"""The kernels. `protocol` says what a back end provides, and `selection` which one serves a call."""
