"""Image and video decoding, and enumeration of the frames in a gallery."""
