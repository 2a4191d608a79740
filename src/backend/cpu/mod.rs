//! The SIMD backend. Each f32 kernel is written once, dispatched to an instruction set at run time,
//! and run on the current rayon pool.

pub(crate) mod inference;
mod lattice;
mod scoring;
mod simd;
#[cfg(feature = "train")]
mod training;

pub use self::simd::device::Cpu;
#[cfg(feature = "train")]
pub(crate) use self::{
    simd::buffer::Vector,
    training::batch::Batch,
    training::online_model::{OnlineModel, WeightRow},
};
