"""The parts of a decoder layer, written once against `kernels.interface`."""
