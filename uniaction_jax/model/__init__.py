"""The networks: the DiT and its action adapter, the codecs and the text encoder."""
