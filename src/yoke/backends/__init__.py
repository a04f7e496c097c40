"""The operations that models are written against, once for each kind of device."""
