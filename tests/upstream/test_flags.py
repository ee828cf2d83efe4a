"""Reading llama-server's options, and turning them into the scorer's settings."""

import re

import pytest

from proxy.models.mirror import mirror_of
from proxy.upstream.flags import Flags
from scorer.errors import Unsupported
from scorer.options import Placement, ScorerSettings
from scorer.server.props import Props

pytestmark = pytest.mark.quick


def mirrored(line="", environment=(), ini=(), n_ctx=2048, **own):
    flags, props = Flags(line.split(), dict(environment), ini), Props("m", "m", n_ctx, slots=4)
    return mirror_of(ScorerSettings(**own), flags, None, props, "/absent/m.gguf")


def overrides(*arguments, **own):
    return mirrored(*arguments, **own).settings.overrides()


def test_flags_override_variables_which_override_the_config_file():
    ini = "version = 1\r\nctv = q5_0 ; a comment\r\n[*]\nctv = q4_1\nLLAMA_ARG_ROPE_FREQ_BASE=7\n"
    ini += "cache-type-k = q5_1\nrope-scaling = yarn\n[other]\nyarn-orig-ctx = 9\n"
    environment = {"LLAMA_ARG_CACHE_TYPE_K": "q8_0", "LLAMA_ARG_ROPE_SCALING_TYPE": "linear"}
    assert overrides("--cache_type_k q4_0", environment, [ini]) == {
        "rope_scaling": "linear",
        "rope_freq_base": 7,
        "cache_type_k": "q4_0",
        "cache_type_v": "q5_0",
    }


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-m a.gguf -ngl 99 -fa on -ctkd q4_0 --temp 0", {}),
        ("-ctk f16 --rope-freq-base 0 --yarn-ext-factor -1 --yarn-orig-ctx 0", {}),
        ("--yarn-ext-factor 0", {"yarn_ext_factor": 0}),
        ("--rope-freq-scale 0.5 --rope-scale 4", {"rope_freq_scale": 0.25}),
        ("--rope-scale 4 --rope-freq-scale 0.5", {"rope_freq_scale": 0.5}),
        (
            '--override-kv a=int:1,"b=str:x,y" --override-kv c=bool:false',
            {"override_kv": ("a=int:1", "b=str:x,y", "c=bool:false")},
        ),
    ],
)
def test_what_changes_scores_is_mirrored(line, expected):
    assert overrides(line) == expected


def test_rotation_counts_only_with_a_quantised_cache():
    environment = {"LLAMA_ATTN_ROT_DISABLE": "1"}
    assert overrides("", environment) == {}
    assert overrides("-ctk q8_0", environment) == {"cache_type_k": "q8_0", "cache_rotation": False}


def test_an_explicit_setting_wins_with_a_warning(caplog):
    assert overrides("-ctk q4_0 -ctv q4_0", cache_type_k="f16") == {"cache_type_v": "q4_0"}
    assert "scorer.cache_type_k differs" in caplog.text and "cache_type_v" not in caplog.text


@pytest.mark.parametrize(
    ("line", "environment", "name"),
    [
        ("--ple extra.gguf", {}, "--shard"),
        ("-ctk turbo3", {}, "--cache-type-k"),
        ("--control-vector gone.gguf", {}, "control vector gone.gguf"),
        ("", {"LLAMA_MOE_RANDOM_ROUTING": "1"}, "LLAMA_MOE_RANDOM_ROUTING"),
        ("", {"LLAMA_DSV41_SPARSE": "0"}, "LLAMA_DSV41_SPARSE"),
        ("", {"GGML_CUDA_MMQ_PREC": "q8"}, "GGML_CUDA_MMQ_PREC"),
    ],
)
def test_what_cannot_be_mirrored_is_refused_by_name(line, environment, name):
    with pytest.raises(Unsupported, match=name):
        mirrored(line, environment).require_faithful()


def test_placement():
    line = "-dev CUDA0,CUDA1 -ts 3/1 -sm odd -ncmoe 5 -ot exps=CPU,attn=CUDA1"
    expected = {"n_cpu_moe": 5, "override_tensor": "exps=CPU", "cpu_moe": True}
    environment = {"LLAMA_ARG_CPU_MOE": "on"}
    placement = Placement(device="CUDA0,CUDA1", tensor_split="3,1", **expected)
    assert mirrored(line, environment).server.placement == placement
    over_rpc = mirrored(f"{line} --rpc a:1", environment)
    assert over_rpc.server.placement == Placement(**expected) and over_rpc.settings.rpc is None


def test_dense_layers_on_the_cpu():
    rules = [
        rule.removesuffix("=CPU") for rule in mirrored("-ncffn 2").server.placement.override_tensor
    ]
    names = ("blk.1.ffn_up.weight", "blk.1.attn_q.weight", "blk.2.ffn_up.weight")
    assert [any(re.search(rule, name) for rule in rules) for name in names] == [True, False, False]


def test_the_scorer_sees_llama_servers_gpus_unless_the_user_chose_its_own(monkeypatch):
    theirs = {"CUDA_VISIBLE_DEVICES": "2,3"}
    server = mirrored("-dev CUDA1", theirs).server
    assert (dict(server.variables), server.placement.device) == (theirs, ("CUDA1",))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    server = mirrored("-dev CUDA1", theirs).server
    assert (server.variables, server.placement.device) == ((), None)  # its CUDA1 is not ours


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-c 2048 -np 4", 512),
        ("-kvu -np 4 --kv-unified-per-slot 512", 2048),
        ("-np 4 --kv-unified-per-slot 512", 512),
        ("--kv-unified-per-slot 512 -c 8192", 8192),
    ],
)
def test_the_size_that_picks_longropes_side(line, expected):
    assert mirrored(line, n_ctx=512).server.rope_n_ctx == expected


def test_no_key_is_kept():
    flags = Flags(["--api-key", "secret", "--hf-token", "secret"], {"LLAMA_API_KEY": "secret"})
    assert "secret" not in repr(vars(flags))
