"""LBYL-Net and its parts: the anchors, the context modules, the Darknet backbone and the text encoders."""
