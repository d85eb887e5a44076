"""The problems that `check` and `bench` pose, as plain data."""

from deltakern.cli.cases._attention import AttentionCase, CentroidsCase, SuperpositionCase, TopkCase
from deltakern.cli.cases._delta import CommitCase, DeltaRuleCase, MixerCase, Rule, SummaryCase
from deltakern.cli.cases._layer import ConvCase, LayerCase, NormCase, ProjectionCase
from deltakern.cli.cases._passes import DECAYS, ELEMENT_BYTES

__all__ = [
    "DECAYS",
    "ELEMENT_BYTES",
    "AttentionCase",
    "Case",
    "CentroidsCase",
    "CommitCase",
    "ConvCase",
    "DeltaRuleCase",
    "IndexCase",
    "LayerCase",
    "MixerCase",
    "NormCase",
    "ProjectionCase",
    "Rule",
    "SummaryCase",
    "SuperpositionCase",
    "TopkCase",
]

IndexCase = CentroidsCase | TopkCase | SuperpositionCase
Case = DeltaRuleCase | ConvCase | NormCase | ProjectionCase | LayerCase | AttentionCase | IndexCase
