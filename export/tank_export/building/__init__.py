"""From a source and its options to a parameter file or a bundle."""
