//! The backward pass in Candle's own ops, which run on any device and can be differentiated again.
//!
//! It has the formulas and the names of `cpu/backward/`. Heads are `[batch, tokens, heads, head_dim]`
//! here, in the dtype of the arithmetic.

use candle_core::{D, Result, Tensor};

use super::{Gradients, Saved, gradient_dims};
use crate::HeadLayout;
use crate::ops::{self, Channels, Job, Rotary, table_dtype};

impl Saved {
    /// `gradient` is not empty.
    pub fn in_tensor_ops(&self, gradient: &Tensor) -> Result<Gradients> {
        let (src, wide) = (&self.src, table_dtype(self.src.dtype()));
        let g = self.tokens_first(&gradient.to_dtype(wide)?)?;
        let x = match self.heads {
            Some(_) => src.to_dtype(wide)?.reshape(g.shape())?,
            None => self.tokens_first(&src.to_dtype(wide)?)?,
        };
        let mut back = g.clone();
        if self.rotates {
            let rotary = Rotary {
                layout: HeadLayout::TokensFirst,
                ..self.rotary.transposed()
            };
            let table = self.table().joined(rotary.window)?;
            [back] = ops::rotate(&rotary, &table, [Job::rotated("the gradient", &g)])?;
        }

        let learns_angles = self.table().is_learned();
        let (mut normed, mut of_x, mut of_weight) = (x.clone(), back.clone(), None);
        if let Some(norm) = &self.norm {
            // Each row is what one mean is taken over: a head, or all heads of a token.
            let rows = |x: &Tensor| x.reshape(((), norm.weight.elem_count()));
            let (x_rows, back) = (rows(&x)?, rows(&back)?);
            let rms = (x_rows.sqr()?.mean_keepdim(1)? + norm.eps)?.sqrt()?;
            let unit = x_rows.broadcast_div(&rms)?;
            let weight = (norm.weight.to_dtype(wide)? + f64::from(norm.adds_one))?;

            let of_unit = back.broadcast_mul(&weight)?;
            let along = (&of_unit * &unit)?.mean_keepdim(1)?;
            let of_rows = (of_unit - unit.broadcast_mul(&along)?)?.broadcast_div(&rms)?;
            of_x = of_rows.reshape(x.shape())?;
            if norm.weight.track_op() {
                of_weight = Some((back * &unit)?.sum(0)?.to_dtype(norm.weight.dtype())?);
            }
            if learns_angles {
                normed = unit.broadcast_mul(&weight)?.reshape(x.shape())?;
            }
        }

        let of_src = || match (self.heads, self.rotary.layout) {
            (None, HeadLayout::HeadsFirst) => of_x.transpose(1, 2)?.to_dtype(src.dtype()),
            _ => of_x.reshape(src.shape())?.to_dtype(src.dtype()),
        };
        let of_table = || self.of_table(&normed, &g);
        Ok(Gradients {
            src: src.track_op().then(of_src).transpose()?,
            weight: of_weight,
            table: learns_angles.then(of_table).transpose()?,
        })
    }

    /// A view of `x`, which has the shape of the job's result.
    fn tokens_first(&self, x: &Tensor) -> Result<Tensor> {
        match (self.rotary.layout, x.rank()) {
            (HeadLayout::HeadsFirst, _) => x.transpose(1, 2),
            (HeadLayout::TokensFirst, 3) => x.unsqueeze(0),
            (HeadLayout::TokensFirst, _) => Ok(x.clone()),
        }
    }

    fn of_table(&self, normed: &Tensor, g: &Tensor) -> Result<Tensor> {
        let Channels {
            start,
            pairs,
            block_pairs,
            ..
        } = self.rotary.channels;
        let (batch, tokens, heads, _) = normed.dims4()?;
        let halves = |x: &Tensor| -> Result<_> {
            let shape = (batch, tokens, heads, pairs / block_pairs, 2, block_pairs);
            let blocks = x.narrow(D::Minus1, start, 2 * pairs)?.reshape(shape)?;
            Ok((blocks.narrow(4, 0, 1)?, blocks.narrow(4, 1, 1)?))
        };
        let ((a, b), (g_a, g_b)) = (halves(normed)?, halves(g)?);
        let of_cos = (((&g_a * &a)? + (&g_b * &b)?)?.sum(2)? * self.rotary.cos_scale)?;
        let of_sin = (((&g_b * &a)? - (&g_a * &b)?)?.sum(2)? * self.rotary.sin_scale)?;
        let mut of_rows =
            Tensor::stack(&[of_cos, of_sin], 0)?.reshape((2, batch, tokens, pairs))?;

        let [_, table_batch, table_rows, _] = gradient_dims(self.table());
        let read = self.rotary.window.rows();
        // A row that several tokens read gets the sum of their gradients.
        for (dim, size) in [(1, table_batch), (2, read.len())] {
            if of_rows.dim(dim)? != size {
                of_rows = of_rows.sum_keepdim(dim)?;
            }
        }
        of_rows.pad_with_zeros(2, read.start, table_rows - read.end)
    }
}
