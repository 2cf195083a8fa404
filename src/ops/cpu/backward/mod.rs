//! The backward pass of a norm and of learned angles.
