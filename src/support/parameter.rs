//! The identifiers by which errors and warnings refer to parameters.

macro_rules! define_parameters {
    ($($variant:ident = $name:literal,)*) => {
        /// A parameter that the caller sets. Each front end has its own name for it; see
        /// [`ParameterFormatter`].
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Parameter {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Parameter {
            /// Every parameter.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Returns the name in the Rust API.
            pub fn get_name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

define_parameters! {
    // Reading a corpus
    Template = "template",
    Dialect = "dialect",
    Lexicon = "lexicon",
    Format = "format",
    Separator = "separator",
    Encoding = "encoding",
    LabelColumn = "label_column",
    InputColumns = "input_columns",
    SequenceColumn = "sequence_column",
    LabelNames = "label_names",
    Comments = "comments",
    Tokenizer = "tokenizer",
    MinCount = "min_count",
    PartialLabels = "partial_labels",
    // The model
    Kind = "kind",
    Features = "features",
    Transitions = "transitions",
    Boundaries = "boundaries",
    Scheme = "scheme",
    ModelFormat = "model_format",
    // The optimiser
    Algorithm = "algorithm",
    L1 = "l1",
    L2 = "l2",
    MaxIterations = "max_iterations",
    Gap = "gap",
    Tolerance = "tolerance",
    Period = "period",
    Seed = "seed",
    History = "history",
    MaxLinesearch = "max_linesearch",
    Eta = "eta",
    BatchSize = "batch_size",
    CalibrationEta = "calibration_eta",
    CalibrationRate = "calibration_rate",
    CalibrationSamples = "calibration_samples",
    CalibrationCandidates = "calibration_candidates",
    CalibrationMaxTrials = "calibration_max_trials",
    Decay = "decay",
    Kappa = "kappa",
    StepMin = "step_min",
    StepMax = "step_max",
    StepIncrease = "step_increase",
    StepDecrease = "step_decrease",
    Backtrack = "backtrack",
    PaType = "pa_type",
    Cost = "cost",
    ErrorSensitive = "error_sensitive",
    Averaging = "averaging",
    Variance = "variance",
    Gamma = "gamma",
    Shrinking = "shrinking",
    // The trainer
    Init = "init",
    InitAs = "init_as",
    Dev = "dev",
    Patience = "patience",
    CheckpointInterval = "checkpoint_interval",
    Resume = "resume",
    FoldCount = "fold_count",
    // The hardware
    Backend = "backend",
    AdapterIndex = "adapter_index",
    MemoryLimit = "memory_limit",
    ThreadCount = "thread_count",
    Communicator = "communicator",
    // Decoding
    Paths = "paths",
    Posterior = "posterior",
    Forcing = "forcing",
    // Benchmarks
    TimeLimitSeconds = "time_limit_seconds",
    MaxRepeatCount = "max_repeat_count",
}

/// Formats a parameter as a front end spells it. The second argument is a value to assign to it, as
/// in "pass `format=columns`".
pub type ParameterFormatter = fn(Parameter, Option<&str>) -> String;

impl Parameter {
    /// The [`ParameterFormatter`] of the Rust API, which `Display` uses: `name` or `name=value`.
    pub fn format_for_rust(self, value: Option<&str>) -> String {
        match value {
            Some(value) => format!("{}={value}", self.get_name()),
            None => self.get_name().into(),
        }
    }
}
