"""What `torch_xla.stablehlo` is made of. docs/export.md defines the format."""
