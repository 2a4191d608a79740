"""Definitions of the benchmark workloads and rows."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

TEMPLATE_DIRECTORY = Path(__file__).resolve().parents[2] / "datasets" / "templates"
WINDOW_TEMPLATE = TEMPLATE_DIRECTORY / "window.txt"
WORDS_TEMPLATE = TEMPLATE_DIRECTORY / "words.txt"


@dataclass(frozen=True)
class Workload:
    """A training problem. Rows with the same workload reuse the same peer runs."""

    corpus: str
    template: Path = WORDS_TEMPLATE
    l1: float = 0.0
    l2: float = 2.0
    features: Literal["seen", "all"] = "seen"
    # Train on only the first `prefix_length` sequences.
    prefix_length: int | None = None
    # Also train on each later sequence that contains a new label.
    cover_all_labels: bool = False
    # An algorithm name of CRFsuite. The other peers run only lbfgs.
    peer_algorithm: str = "lbfgs"
    # None trains the peers until they converge.
    peer_max_iterations: int | None = None

    @property
    def has_edges(self) -> bool:
        """Whether transitions depend on the observations."""
        lines = self.template.read_text(encoding="utf-8").splitlines()
        return any(line.startswith("B") and "%" in line for line in lines)

    @property
    def title(self) -> str:
        parts = [
            self.corpus + (" (part)" if self.prefix_length else ""),
            self.template.stem if self.template.parent == TEMPLATE_DIRECTORY else "",
            "all pairs" if self.features == "all" else "",
            "L1" if self.l1 else "",
        ]
        return ", ".join(filter(None, parts))


# What a row measures:
#   objective  the time to reach the peers' lowest objective
#   epoch      the mean time of an epoch
#   tag        text-to-text tagging, against CRF++ and Wapiti
#   viterbi    tagging with many labels, against CRFsuite
#   small      the whole training command, with each tool's defaults
#   nbest      n-best decoding, against chaincrf's 1-best decoding
#   tune       `chaincrf tune`, against one training run
#   scaling    an iteration on `thread_count` threads, against one thread
RowKind = Literal["objective", "epoch", "tag", "viterbi", "small", "nbest", "tune", "scaling"]


@dataclass(frozen=True)
class Row:
    """One benchmark: a workload, chaincrf's settings, and the `kind` of measurement."""

    name: str
    workload: Workload
    kind: RowKind = "objective"
    algorithm: str = "auto"
    thread_count: int = 2
    max_iterations: int | None = None
    path_count: int = 1


CONLL = Workload("conll2000", WINDOW_TEMPLATE)
CONLL_ALL = replace(CONLL, features="all")
EWT = Workload("ud-en-ewt-xpos")
PD1998 = Workload("pd1998-seg", TEMPLATE_DIRECTORY / "characters.txt")
GROBID = "grobid-segmentation"


def build_rows(corpus_names: list[str], templates: dict[str, Path]) -> list[Row]:
    """Returns the rows for `corpus_names`. `templates` covers GROBID and user-supplied corpora."""
    training_workloads = {
        "conll-l2": CONLL,
        "conll-l1": replace(CONLL, l1=0.1, l2=0.2),
        "conll-all": CONLL_ALL,
        "conll-edges": replace(
            CONLL_ALL, template=TEMPLATE_DIRECTORY / "edges.txt", prefix_length=1000
        ),
        "bc2gm": Workload("bc2gm"),
        "pd1998": PD1998,
        "ewt-l2": EWT,
        "ewt-l1": replace(EWT, l1=0.1, l2=0.2),
        "usaddress": Workload("usaddress"),
        "cltt": Workload("ud-cs-cltt-xpos"),
        # The shortest prefix with 300 labels has so many tokens that CRFsuite would complete only
        # a few iterations within the time limit.
        "brown": Workload("brown", prefix_length=250, cover_all_labels=True),
    }
    if GROBID in templates:
        training_workloads["grobid"] = Workload(GROBID, templates[GROBID], features="all")
    known_corpora = {GROBID, *(workload.corpus for workload in training_workloads.values())}
    training_workloads |= {
        corpus: Workload(corpus, templates.get(corpus, WORDS_TEMPLATE))
        for corpus in corpus_names
        if corpus not in known_corpora
    }
    tagging_workloads = {
        "conll": CONLL,
        "bc2gm": training_workloads["bc2gm"],
        "pd1998": PD1998,
        "ewt": replace(EWT, prefix_length=3000),
        "usaddress": training_workloads["usaddress"],
    }
    sgd_workload = replace(CONLL, peer_algorithm="l2sgd", peer_max_iterations=20)
    margin_workloads = {
        algorithm: replace(sgd_workload, l2=0.0, peer_algorithm=peer_algorithm)
        for algorithm, peer_algorithm in [("perceptron", "ap"), ("pa", "pa"), ("arow", "arow")]
    }
    all_rows = [
        *(Row(f"auto/{name}", workload) for name, workload in training_workloads.items()),
        *(
            Row(f"lbfgs/{name}", workload, algorithm="lbfgs")
            for name, workload in training_workloads.items()
        ),
        *(
            Row(f"lbfgs/{name}-serial", training_workloads[name], algorithm="lbfgs", thread_count=1)
            for name in ("conll-l2", "conll-l1")
        ),
        Row("sgd/conll", sgd_workload, algorithm="sgd", max_iterations=40),
        Row("sgd/conll-serial", sgd_workload, algorithm="sgd", thread_count=1, max_iterations=40),
        *(
            Row(f"{name}/conll", workload, "epoch", name, 1, 20)
            for name, workload in margin_workloads.items()
        ),
        # The peers that read column text support only `features="all"`.
        *(
            Row(f"tag/{name}", replace(workload, features="all"), "tag", thread_count=1)
            for name, workload in tagging_workloads.items()
        ),
        *(
            Row(f"viterbi/{name}", training_workloads[name], "viterbi", thread_count=1)
            for name in ("cltt", "brown")
        ),
        Row("small/conll", replace(CONLL, prefix_length=100), "small"),
        *(
            Row(f"nbest/{count}", CONLL, "nbest", thread_count=1, path_count=count)
            for count in (10, 100)
        ),
        Row("tune/conll", CONLL, "tune"),
        Row("scaling/pd1998", PD1998, "scaling", "lbfgs", 16, 20),
    ]
    return [row for row in all_rows if row.workload.corpus in corpus_names]
