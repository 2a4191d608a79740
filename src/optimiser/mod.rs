//! The optimisation algorithms, and the loop that runs them.
//!
//! [`core`] defines the [`Optimiser`](core::Optimiser) trait and its inputs. Each algorithm is one
//! file in [`batch`], [`stochastic`] or [`margin`], except for [`auto`], which combines two of
//! them. [`driver`] creates and runs an optimiser. The public items are re-exported from
//! [`train`](crate::train).

pub(crate) mod auto;
pub(crate) mod batch;
pub(crate) mod core;
pub(crate) mod driver;
mod margin;
mod stochastic;
