"""The lab: a leaf-spine ECMP fabric of kernel network namespaces on one machine."""
