"""Talk to a model outside of training, for `rollwright chat` and `rollwright serve`."""
