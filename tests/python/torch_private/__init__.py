"""`tilewright._torch_private`. These tests also run on the oldest supported PyTorch."""
