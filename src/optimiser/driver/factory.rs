//! Maps each [`Algorithm`] to its optimiser and its memory usage.

use super::dyn_backend::DynBackend;
use crate::backend::{Cpu, DistributedBackend, Point, TrainingBackend};
use crate::corpus::Sequences;
use crate::model::ModelKind;
use crate::optimiser::auto::{self, Auto};
use crate::optimiser::batch::bcd::{self, Bcd};
use crate::optimiser::batch::lbfgs::{self, DEFAULT_HISTORY_SIZE, Lbfgs, LbfgsConfig};
use crate::optimiser::batch::rprop::{self, Rprop};
use crate::optimiser::core::options::{Algorithm, Options};
use crate::optimiser::core::preconditioner::ScaleStatistics;
use crate::optimiser::core::{MemoryUsage, Optimiser, Problem};
use crate::optimiser::margin::MarginOptimiser;
use crate::optimiser::margin::arow::{self, Arow};
use crate::optimiser::margin::mira::{self, Mira};
use crate::optimiser::margin::passive_aggressive::{self, PassiveAggressive};
use crate::optimiser::margin::perceptron::{self, Perceptron};
use crate::optimiser::stochastic::adagrad::{self, Adagrad};
use crate::optimiser::stochastic::asgd::{self, Asgd};
use crate::optimiser::stochastic::online::OnlineOptimiser;
use crate::optimiser::stochastic::sgd::{self, Sgd};
use crate::optimiser::stochastic::sgd_l1::{self, SgdL1};
use crate::support::message::message;
use crate::{Communicator, Error, Parameter, Result};

/// Returns the memory that the optimiser for `options.algorithm` allocates.
pub(crate) fn get_memory_usage(
    problem: &Problem<'_>,
    options: &Options,
    communicator: Communicator,
) -> MemoryUsage {
    match options.algorithm {
        Algorithm::Auto => auto::get_memory_usage(problem, options, communicator),
        Algorithm::Lbfgs | Algorithm::Owlqn => {
            lbfgs::get_memory_usage(problem, options.history.unwrap_or(DEFAULT_HISTORY_SIZE))
        }
        Algorithm::Sgd => sgd::MEMORY_USAGE,
        Algorithm::Asgd => asgd::MEMORY_USAGE,
        Algorithm::SgdL1 => sgd_l1::MEMORY_USAGE,
        Algorithm::Adagrad => adagrad::MEMORY_USAGE,
        Algorithm::Rprop => rprop::MEMORY_USAGE,
        Algorithm::Bcd => bcd::MEMORY_USAGE,
        Algorithm::Perceptron => perceptron::MEMORY_USAGE,
        Algorithm::Pa => passive_aggressive::MEMORY_USAGE,
        Algorithm::Arow => arow::MEMORY_USAGE,
        Algorithm::Mira => mira::MEMORY_USAGE,
    }
}

/// Creates the optimiser for `options.algorithm`. `chunks` are the sequences for the SGD phase of
/// `auto`, if they differ from those of `problem`.
pub(super) fn create_optimiser<'a>(
    backend: &'a dyn DynBackend,
    problem: Problem<'a>,
    chunks: Option<&'a Sequences>,
    options: &Options,
    statistics: &'a ScaleStatistics,
) -> Result<Box<dyn Optimiser + 'a>> {
    let algorithm = options.algorithm;
    if !algorithm.supports_all_backends() && !backend.get_capabilities().supports_all_algorithms {
        return Err(Error::Unsupported(message![
            Parameter::Algorithm.with_value(algorithm),
            " runs only on ",
            Parameter::Backend.with_value("cpu")
        ]));
    }
    if problem.layout.get_kind() == ModelKind::Memm && !algorithm.is_likelihood_based() {
        let message = message![
            Parameter::Algorithm.with_value(algorithm),
            " does not normalise scores, so it cannot train a MEMM"
        ];
        return Err(Error::setting(Parameter::Kind, message));
    }
    let communicator = backend.get_communicator();
    if communicator.get_rank_count() > 1
        && !algorithm.supports_all_backends()
        && algorithm != Algorithm::Rprop
    {
        let message = message![
            Parameter::Algorithm.with_value(algorithm),
            " does not support multiple ranks; use auto, lbfgs, owlqn, rprop or sgd"
        ];
        return Err(Error::setting(Parameter::Communicator, message));
    }
    let (cpu, averaging) = (Cpu::new(), options.averaging.unwrap_or(true));
    Ok(match algorithm {
        Algorithm::Auto | Algorithm::Lbfgs | Algorithm::Owlqn | Algorithm::Sgd => {
            backend.create_generic_optimiser(problem, chunks, options, statistics)?
        }
        Algorithm::Asgd => Box::new(OnlineOptimiser::new(
            cpu,
            problem,
            options,
            Asgd::new(cpu, &problem, options)?,
        )?),
        Algorithm::SgdL1 => Box::new(OnlineOptimiser::new(
            cpu,
            problem,
            options,
            SgdL1::new(cpu, &problem, options)?,
        )?),
        Algorithm::Adagrad => {
            Box::new(OnlineOptimiser::new(cpu, problem, options, Adagrad::new(&problem, options))?)
        }
        Algorithm::Rprop => Box::new(Rprop::new(
            DistributedBackend { backend: cpu, communicator },
            problem,
            options,
        )?),
        Algorithm::Bcd => Box::new(Bcd::new(cpu, problem, options)?),
        Algorithm::Perceptron => Box::new(MarginOptimiser::new(
            cpu, problem, options, statistics, averaging, Perceptron,
        )?),
        Algorithm::Pa => Box::new(MarginOptimiser::new(
            cpu,
            problem,
            options,
            statistics,
            averaging,
            PassiveAggressive::new(options),
        )?),
        Algorithm::Arow => Box::new(MarginOptimiser::new(
            cpu,
            problem,
            options,
            statistics,
            false,
            Arow::new(&problem, options),
        )?),
        Algorithm::Mira => Box::new(MarginOptimiser::new(
            cpu,
            problem,
            options,
            statistics,
            false,
            Mira::new(&problem, options),
        )?),
    })
}

/// Creates one of the optimisers that [run on every backend](Algorithm::supports_all_backends).
pub(super) fn create_generic_optimiser<'a, B: TrainingBackend>(
    backend: &'a B,
    problem: Problem<'a>,
    chunks: Option<&'a Sequences>,
    options: &Options,
    statistics: &'a ScaleStatistics,
) -> Result<Box<dyn Optimiser + 'a>> {
    Ok(match options.algorithm {
        Algorithm::Auto => Box::new(Auto::new(backend, problem, chunks, options, statistics)?),
        Algorithm::Lbfgs | Algorithm::Owlqn => {
            let batch = backend.prepare_batch(problem.layout, problem.sequences)?;
            let point = Point {
                weights: problem.allocate_initial_weights(backend)?,
                gradient: backend.allocate_vector(problem.layout.get_weight_count())?,
            };
            let config = LbfgsConfig {
                statistics,
                starts_preconditioned: statistics.is_ill_conditioned,
                default_history_size: DEFAULT_HISTORY_SIZE,
            };
            Box::new(Lbfgs::new(backend, batch, problem, options, config, point, 0)?)
        }
        Algorithm::Sgd => Box::new(Sgd::new(backend, problem, options)?),
        algorithm => unreachable!("{algorithm} runs only on the CPU backend"),
    })
}
