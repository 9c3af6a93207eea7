"""OCP Microscaling (MX): formats, storage, quantisation and products at extreme scales."""
