//! The rows of the rotation alone: what is called, and what it is compared with.

use candle_core::{DType, Device, Error, Result, Tensor};
use candle_nn::rotary_emb;
use candle_rope::{
    Destination, Operand, Pairing, Positions, RopeConfig, RopeParameters, RotaryEmbedding,
};

use crate::row::{Row, Times, label};
use crate::timing::Call;
use crate::workload::{Shape, cycling, tables};

const PAIRINGS: [Pairing; 2] = [Pairing::HalfSplit, Pairing::Interleaved];
const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// `RotaryEmbedding::apply` on contiguous input, the only kind that candle-nn takes.
    Contiguous,
    New,
    /// Into destinations laid out as q and k are, which every call reuses.
    Reused,
    InPlace,
    IntoCache,
    /// `RotaryEmbedding::at` alone.
    Rows,
}

/// A departure from 32 + 8 whole heads of 128 at cached positions.
#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Plain,
    HeadDim(usize),
    Partial,
    SingleTokens,
    BeyondCache,
    Mrope,
    Axial,
}

#[derive(Clone, Copy)]
pub struct Case {
    mode: Mode,
    variant: Variant,
    dtype: DType,
    pairing: Pairing,
    tokens: usize,
}

impl Case {
    pub fn all(device: &Device) -> Vec<Self> {
        use {Mode::*, Variant::*};
        let mut cases = Vec::new();
        let mut add = |mode, variant, dtypes: &[DType], pairings: &[Pairing], sizes: &[usize]| {
            for (&dtype, &pairing) in dtypes
                .iter()
                .flat_map(|d| pairings.iter().map(move |p| (d, p)))
            {
                cases.extend(sizes.iter().map(|&tokens| Self {
                    mode,
                    variant,
                    dtype,
                    pairing,
                    tokens,
                }));
            }
        };
        let sizes: &[usize] = match device {
            Device::Cpu => &[1, 16, 512, 4096],
            _ => &[1, 16, 512, 4096, 8192, 65536],
        };
        add(Contiguous, Plain, &DTYPES, &PAIRINGS, sizes);
        if !device.is_metal() {
            add(Contiguous, Plain, &[DType::F64], &PAIRINGS, &sizes[..4]);
        }
        add(New, Plain, &DTYPES, &PAIRINGS, sizes);
        add(Reused, Plain, &DTYPES, &PAIRINGS, sizes);
        add(InPlace, Plain, &DTYPES, &PAIRINGS, sizes);
        add(IntoCache, Plain, &DTYPES, &PAIRINGS[..1], &[1, 512]);
        let heads = [64, 80, 96, 256].map(HeadDim);
        for variant in heads
            .into_iter()
            .chain([Partial, SingleTokens, BeyondCache, Mrope, Axial])
        {
            add(New, variant, &DTYPES[..2], &PAIRINGS, &[512]);
            add(InPlace, variant, &DTYPES[..2], &PAIRINGS, &[512]);
        }
        for variant in [BeyondCache, Mrope, Axial] {
            add(Rows, variant, &[DType::BF16], &PAIRINGS[..1], &[4096]);
        }
        cases
    }
}

impl Row for Case {
    fn label(&self) -> String {
        let mode = match self.mode {
            Mode::Contiguous => "contiguous",
            Mode::New => "new",
            Mode::Reused => "reused",
            Mode::InPlace => "in place",
            Mode::IntoCache => "k into cache",
            Mode::Rows => "make rows",
        };
        let variant = match self.variant {
            Variant::Plain => "",
            Variant::HeadDim(head_dim) => &format!(", heads of {head_dim}"),
            Variant::Partial => ", a quarter rotated",
            Variant::SingleTokens => ", batch of single tokens",
            Variant::BeyondCache => ", beyond the cache",
            Variant::Mrope => ", MRoPE",
            Variant::Axial => ", axial",
        };
        let (call, shape) = (format!("{mode}{variant}"), self.shape());
        label(&call, self.dtype, self.pairing, shape.batch * shape.tokens)
    }

    fn measure(&self, device: &Device) -> Result<Times> {
        Times::of(self.ours(device)?, self.peer(device)?, self.bytes(), device)
    }
}

impl Case {
    /// What the call reads, and so what the copy moves.
    fn bytes(&self) -> usize {
        self.shape().bytes() / if self.mode == Mode::IntoCache { 5 } else { 1 }
    }

    fn peer(&self, device: &Device) -> Result<(&'static str, Call)> {
        Ok(match (self.mode, self.variant) {
            (Mode::Contiguous, _) => ("candle-nn", self.candle_nn(device)?),
            (Mode::IntoCache, _) => ("rotate, then append", self.then_append(device)?),
            (Mode::Rows, _) => (
                "one layer's apply",
                Self {
                    mode: Mode::New,
                    ..*self
                }
                .ours(device)?,
            ),
            (_, Variant::Plain) => ("contiguous(), candle-nn", self.candle_nn(device)?),
            _ => (
                "plain",
                Self {
                    variant: Variant::Plain,
                    ..*self
                }
                .ours(device)?,
            ),
        })
    }

    /// Every variant has as many bytes as the plain shape, to within a token.
    fn shape(&self) -> Shape {
        let (batch, tokens, head_dim) = match self.variant {
            Variant::HeadDim(head_dim) => (1, self.tokens * 128 / head_dim, head_dim),
            Variant::SingleTokens => (self.tokens, 1, 128),
            _ => (1, self.tokens, 128),
        };
        Shape {
            batch,
            tokens,
            head_dim,
            dtype: self.dtype,
        }
    }

    fn embedding(&self, device: &Device) -> Result<RotaryEmbedding> {
        let parameters = match self.variant {
            Variant::Partial => r#"{"partial_rotary_factor": 0.25}"#,
            Variant::Mrope => r#"{"mrope_section": [16, 24, 24]}"#,
            Variant::Axial => r#"{"rope_type": "axial"}"#,
            _ => "{}",
        };
        let parameters: RopeParameters = serde_json::from_str(parameters).map_err(Error::wrap)?;
        let config = RopeConfig::new(self.shape().head_dim, parameters.with_theta(10_000.0))?;
        RotaryEmbedding::new(&config.with_pairing(self.pairing)?, device)
    }

    /// Ids for the variants that a range does not describe.
    fn ids(&self, device: &Device) -> Result<Option<Tensor>> {
        let tokens = self.tokens;
        let dims = match self.variant {
            Variant::SingleTokens => (1, tokens, 1),
            Variant::Mrope => (3, 1, tokens),
            Variant::Axial => (2, 1, tokens),
            _ => return Ok(None),
        };
        Ok(Some(
            Tensor::arange(0, (dims.0 * tokens) as u32, device)?.reshape(dims)?,
        ))
    }

    fn inputs<Output>(
        &self,
        device: &Device,
        call: impl Fn(&Tensor, &Tensor) -> Result<Output> + 'static,
    ) -> Result<Call> {
        let make = || match self.shape().projected(device)? {
            (q, k) if self.mode == Mode::Contiguous => Ok((q.contiguous()?, k.contiguous()?)),
            projected => Ok(projected),
        };
        cycling(self.bytes(), device, make, move |(q, k)| call(q, k))
    }

    fn cache(&self, device: &Device) -> Result<Tensor> {
        Tensor::ones((1, 8, 2000, 128), self.dtype, device)
    }

    fn ours(&self, device: &Device) -> Result<Call> {
        let (rope, ids, tokens) = (
            self.embedding(device)?,
            self.ids(device)?,
            self.shape().tokens,
        );
        if self.mode == Mode::Contiguous {
            return self.inputs(device, move |q, k| rope.apply(q, k, 0));
        }
        let beyond = self.variant == Variant::BeyondCache;
        let start = if beyond { 1 << 20 } else { 0 };
        let at = move || {
            rope.at(ids
                .as_ref()
                .map_or((start..start + tokens).into(), Positions::from))
        };
        let rotation = at()?;
        match self.mode {
            Mode::Rows => self.inputs(device, move |_, _| at()),
            // These pay for their rows on every call, as if the model had one layer.
            Mode::New if beyond => self.inputs(device, move |q, k| at()?.apply(q, k)),
            Mode::InPlace if beyond => self.inputs(device, move |q, k| at()?.apply_in_place(q, k)),
            Mode::InPlace => self.inputs(device, move |q, k| rotation.apply_in_place(q, k)),
            Mode::Reused => {
                let make = || {
                    Ok([
                        self.shape().projected(device)?,
                        self.shape().projected(device)?,
                    ])
                };
                cycling(
                    self.bytes(),
                    device,
                    make,
                    move |[(q, k), (new_q, new_k)]| {
                        rotation.run([
                            Operand::rotated(q).to(Destination::view(new_q)),
                            Operand::rotated(k).to(Destination::view(new_k)),
                        ])
                    },
                )
            }
            Mode::IntoCache => {
                let cache = self.cache(device)?;
                self.inputs(device, move |_, k| {
                    rotation.apply_one_into(k, &cache.narrow(2, 100, tokens)?)
                })
            }
            _ => self.inputs(device, move |q, k| rotation.apply(q, k)),
        }
    }

    fn then_append(&self, device: &Device) -> Result<Call> {
        let (rotation, cache) = (
            self.embedding(device)?.at(0..self.tokens)?,
            self.cache(device)?,
        );
        self.inputs(device, move |_, k| {
            cache.slice_set(&rotation.apply_one(k)?, 2, 100)
        })
    }

    fn candle_nn(&self, device: &Device) -> Result<Call> {
        let (cos, sin) = tables(self.tokens, 128, self.dtype, device)?;
        let rope = match self.pairing {
            Pairing::HalfSplit => rotary_emb::rope,
            _ => rotary_emb::rope_i,
        };
        self.inputs(device, move |q, k| {
            Ok((
                rope(&q.contiguous()?, &cos, &sin)?,
                rope(&k.contiguous()?, &cos, &sin)?,
            ))
        })
    }
}
