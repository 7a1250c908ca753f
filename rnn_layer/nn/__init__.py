"""The modules: parameters, options and shapes. The mathematics is in `rnn_layer.equations`."""
