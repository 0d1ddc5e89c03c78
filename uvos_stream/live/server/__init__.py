"""The live server: HTTP routes, streams, and the model replicas that segment them."""
