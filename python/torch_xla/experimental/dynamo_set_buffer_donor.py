"""Scripts import this for `torch.ops.xla.dynamo_set_buffer_donor_`, which `torch_xla` has already defined."""
