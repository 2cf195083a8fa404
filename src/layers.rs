//! An embedding for each layer of a model.
