//! The fixed-period test, which passes when the relative decrease of the best objective over
//! `period` iterations is at most `tolerance`. It does not bound the gap to the optimum.

use crate::Result;
use crate::optimiser::core::options::Options;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};

#[derive(Debug)]
pub(super) struct ToleranceTest {
    /// For each iteration, the lowest objective up to and including it.
    best_objectives: Vec<f64>,
    period: usize,
    /// 0 disables the test.
    tolerance: f64,
}

impl ToleranceTest {
    pub(crate) fn new(options: &Options) -> Self {
        let is_enabled = options.has_tolerance_rule() || !options.algorithm.is_quasi_newton();
        Self {
            best_objectives: Vec::new(),
            period: options.period.unwrap_or(10),
            tolerance: if is_enabled { options.get_tolerance() } else { 0.0 },
        }
    }

    pub(crate) fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        visitor.visit_vec(keys::BEST_OBJECTIVE_BY_ITERATION, &mut self.best_objectives)
    }

    /// Records `objective` for a new iteration, and returns whether the test passes.
    pub(crate) fn check_objective(&mut self, objective: f64) -> bool {
        let current = self.best_objectives.last().map_or(objective, |best| best.min(objective));
        self.best_objectives.push(current);
        let previous = self.best_objectives.iter().rev().nth(self.period);
        self.tolerance > 0.0
            && previous.is_some_and(|previous| previous - current <= self.tolerance * current.abs())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tolerance_bounds_decrease_over_period() {
        let options = Options { tolerance: Some(0.01), period: Some(3), ..Options::default() };
        let mut test = ToleranceTest::new(&options);
        let mut gaps = (0..).map(|iteration| 0.5f64.powi(iteration));
        // The decrease over three iterations is seven times the remaining gap.
        assert_eq!(gaps.find(|gap| test.check_objective(1.0 + gap)), Some(1.0 / 1024.0));
    }
}
