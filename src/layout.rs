//! The order of the dimensions of q and k.

/// The order of the dimensions of q and k.
///
/// It is stated, never inferred: the two orders have the same shape whenever there are as many
/// heads as tokens. It names dimensions only, so any strides are fine under either.
///
/// A projection whose heads are not yet split is marked by
/// [`Operand::with_heads`](crate::Operand::with_heads), and its result comes in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HeadLayout {
    /// `[batch, heads, tokens, head_dim]`.
    #[default]
    HeadsFirst,
    /// `[batch, tokens, heads, head_dim]`, or `[tokens, heads, head_dim]` for packed sequences.
    TokensFirst,
}
