"""fastai's `Learner.to_xla`. Importing torch_xla does not import fastai."""
