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

/// The layout that the caller has stated, if any, and what the file says that q looks like.
#[cfg(feature = "candle")]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExpectedLayout {
    stated: Option<HeadLayout>,
    heads: Option<usize>,
}

#[cfg(feature = "candle")]
impl ExpectedLayout {
    pub fn new(heads: Option<usize>) -> Self {
        let stated = None;
        Self { stated, heads }
    }

    pub fn state(&mut self, layout: HeadLayout) {
        self.stated = Some(layout);
    }

    pub fn get(self) -> HeadLayout {
        self.stated.unwrap_or_default()
    }

    /// With a bare offset, nothing else would notice heads that are taken for tokens. A share of
    /// the heads, as under tensor parallelism, divides their number and passes.
    #[inline]
    pub fn check_for_offset(self, q: &[usize]) -> candle_core::Result<()> {
        if let (None, Some(heads), &[_, second @ 1..=usize::MAX, third, _]) =
            (self.stated, self.heads, q)
            && third == heads
            && !heads.is_multiple_of(second)
        {
            candle_core::bail!(
                "rope: q must be [batch, heads, tokens, head_dim] unless its layout is stated, got \
                 {q:?}, whose third size is the model's {heads} heads; call \
                 `with_layout(HeadLayout::TokensFirst)`, or `with_layout(HeadLayout::HeadsFirst)` if \
                 these are {third} tokens"
            )
        }
        Ok(())
    }
}
