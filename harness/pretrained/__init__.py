"""Other people's pretrained models: finding, sharing, adapting and calling them."""
