"""The operations that `engine=fused` is built from, for each kind of device."""
