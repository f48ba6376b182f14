"""Each job dies, follows a piece of its advice as written, and then finishes with the promised results."""

import json
import re
from pathlib import Path

import pytest
from rig import CONTEXT, MIB

JOBS = Path(__file__).with_name("advice_jobs.py")
INFERENCE_JOBS = JOBS.with_name("inference_jobs.py")
BLIND_JOBS = JOBS.parents[1] / "bench/programs/first_fix_simulated/jobs"
# The job, the room that it has in MiB, its cause, and the advice to follow. A `!` marks what must come first.
CASES = [
    ("unfrozen_base", 416, "waste", "!freeze"),
    ("embedder", 467, "waste", "!no_cache"),
    ("kept_scores", 2282, "waste", "!drop_outputs"),
    ("loaded_twice", 636, "waste", "!one_copy"),
    ("inactive_checkpointing", 707, "waste", "!checkpointing"),
    ("trainer_evaluation", 481, "waste", "!smaller_batch"),
    ("distances", 782, "waste", "!no_broadcast"),
    ("nearest_neighbours", 413, "waste", "!no_broadcast"),
    ("language_model", 707, "peak", "!checkpointing"),
    ("own_loop", 525, "peak", "!checkpointing smaller_batch mixed_precision"),
    ("own_loop", 110, "peak", "!checkpointing+smaller_batch"),
    # A batch of 1 would be enough alone, if the job did not cut it from the whole one.
    ("own_loop", 140, "peak", "!checkpointing+smaller_batch"),
    ("saved_activations", 100, "peak", "!smaller_batch+mixed_precision+offload"),
    ("batch_norm", 544, "peak", "checkpointing smaller_batch"),
    ("large_state", 1223, "peak", "!fused adafactor"),
    ("trainer_activations", 1059, "peak", "!checkpointing smaller_batch mixed_precision"),
    ("trainer_state", 952, "peak", "adafactor"),
    ("preferences", 1609, "peak", "one_copy"),
    ("lightning_activations", 597, "peak", "smaller_batch mixed_precision"),
    ("lightning_state", 1885, "peak", "!single adafactor"),
    ("loading", 299, "peak", "!half_weights"),
    ("loading_own", 193, "peak", "!half_weights"),
    ("eager_attention", 471, "peak", "!fused_attention"),
    ("own_attention", 431, "peak", "fused_attention"),
    ("generation", 342, "peak", "!smaller_batch"),
    ("sentences", 311, "peak", "smaller_batch half_weights"),
    ("negatives", 675, "peak", "checkpointing smaller_batch"),
    ("decoding", 406, "peak", "!tiles"),
    ("denoising", 808, "peak", "!checkpointing"),
    ("adapters", 727, "peak", "!checkpointing"),
    ("full_graph", 361, "peak", "!sparse_adjacency"),
]
# Under a cap, at three quarters of their peak. All that is followed comes first.
INFERENCE_CASES = [
    ("static_cache", 837, "shorter_cache"),
    ("own_cache", 639, "shorter_cache"),
    ("checkpoint_on_card", 387, "load_on_host"),
    ("checkpoint_before_model", 387, "load_on_host"),
    ("autocast_copies", 876, "no_weight_copies"),
    ("similarities", 871, "blocks"),
    ("neighbours_without_model", 3085, "blocks"),
    ("full_size_masks", 1541, "blocks"),
    ("sorting_metric", 732, "release"),
    ("metric_of_few_batches", 225, "results_on_host"),
    ("gathered_frames", 225, "results_on_host"),
    ("data_on_card", 696, "data_on_host"),
    ("all_rows_at_once", 600, "smaller_batch"),
    ("long_recording", 187, "pieces"),
    ("large_image", 753, "pieces"),
    ("long_prompt", 781, "pieces"),
    ("scores_of_every_token", 1650, "blocks"),
    ("two_models", 363, "offload_models"),
    ("several_pictures", 520, "slices"),
    ("two_pipelines", 1684, "one_copy"),
    ("own_model_too_large", 199, "offload_layers"),
    ("text_pipeline", 311, "smaller_batch"),
    ("one_huge_layer", 384, "run_on_host"),
    ("attributions", 320, "smaller_batch"),
    ("masks_after_a_large_pass", 680, "blocks"),
]
# The other spellings, which need not come first: the job, its cap, the advice, and words that mark the spelling.
SPELLINGS = [
    ("old_adapters", 727, "checkpointing", '{"use_reentrant": False}'),
    ("other_optimizer", 927, "single", "foreach=False to RMSprop"),
    ("trainer_unfused", 1803, "fused", "adamw_torch_fused"),
    ("trainer_classifier", 1000, "smaller_batch", "Set trainer.model_accepts_loss_kwargs"),
    ("trainer_own_loss", 1000, "smaller_batch", "Unless your compute_loss"),
    ("lightning_full_precision", 1779, "fused", "configure_optimizers"),
    ("trained_broadcast", 1582, "no_broadcast", "torch.utils.checkpoint"),
    ("own_scores", 1184, "chunked_loss", "an eighth"),
    ("trainer_scores", 1402, "chunked_loss", "compute_loss"),
    ("many_calls", 472, "earlier_backward", "backward() after each"),
    ("validation", 492, "smaller_batch", "the evaluation's batch size"),
    ("validation_with_graph", 504, "no_grad", "torch.no_grad()"),
    ("saved_activations", 525, "offload", "save_on_cpu"),
    ("many_weights", 1531, "shard", "fully_shard"),
    ("many_weights_in_old_torch", 1531, "shard", "FullyShardedDataParallel"),
    ("lightning_weights", 1353, "shard", "FSDPStrategy"),
    ("trainer_weights", 1456, "shard", "fsdp=True"),
    ("old_trainer_weights", 1456, "shard", "full_shard auto_wrap"),
]
INFERENCE_SPELLINGS = [
    ("attention_too_large", 193, "offload_layers", "preload_module_classes"),
    ("median_of_all", 1075, "blocks", ".cpu() on its operands"),
    ("safetensors_on_card", 387, "load_on_host", "load_file"),
    ("old_loading", 299, "half_weights", "torch_dtype="),
    ("float_inputs", 404, "half_weights", "Cast its float32 inputs"),
    ("saved_pipeline", 1150, "half_weights", "pass dtype="),
    ("old_pipeline", 1150, "half_weights", "torch_dtype="),
    ("saved_pipeline", 1150, "offload_layers", "enable_sequential_cpu_offload"),
    ("many_latents", 605, "smaller_batch", "the images in each call"),
    ("independent_samples", 728, "slices", "batch.chunk"),
    ("scores_of_every_token", 1650, "pieces", "past_key_values"),
    ("long_signal", 820, "pieces", "dimension 2"),
]
# Words that would break a job, or mislead, though they suit one that looks like it.
NOT_FOR = [
    ("own_predictions", 226, "compute_on_cpu"),
    ("data_from_a_file", 1372, "map_location"),
    ("frames_like_a_cache", 2150, "attention cache"),
    ("layers_without_modules", 600, "blocks"),
    ("one_huge_input", 400, "Keep the 512 MiB"),
]
TOLERANCES = {"same": 1e-9, "rounding": 1e-3}
UNRECORDED = {"GPUMEMTRACE_RECORD": "off"}


def result(run):
    assert run.status == 0, run.stderr
    return float(re.search(r"^RESULT (\S+)$", run.stdout, re.MULTILINE)[1])


def name(remedy):
    return "+".join(change.get("optimizer", change["action"]) for change in remedy["changes"])


def remedies_under(rig, job, cap):
    failed = rig.run(job, env={"RIG_CAP": cap * MIB})
    assert failed.ran_out, failed.stderr
    return failed.failure["remedies"]


def follow(rig, job, cap, remedy):
    found = result(rig.run(job, env=UNRECORDED | {"RIG_CAP": cap * MIB, "ADVICE": remedy["text"]}))
    if tolerance := TOLERANCES.get(remedy["results"]):
        assert found == pytest.approx(result(rig.run(job, env=UNRECORDED)), rel=max(tolerance, 1e-6))


@pytest.mark.parametrize(("job", "room", "cause", "followed"), CASES, ids=[f"{it[0]}-{it[1]}" for it in CASES])
def test_the_advice_works(rig, job, room, cause, followed):
    expected = result(rig.run((JOBS, job), env=UNRECORDED))
    card = CONTEXT + room * MIB
    failed = rig.run((JOBS, job), card=card)
    assert failed.ran_out, failed.stderr
    remedies = failed.failure["remedies"]
    assert failed.failure["cause"] == cause
    assert any(name(it) == "one_copy" for it in remedies) == ("one_copy" in followed)
    for wanted in followed.split():
        remedy = next(it for it in (remedies[:1] if "!" in wanted else remedies) if name(it) == wanted.strip("!"))
        assert remedy["fits"] is not False, wanted
        assert remedy["results"] == "changed" or job != "batch_norm", wanted
        settings = dict(re.findall(r"(PYTORCH_\w+)=(\S+\w)", remedy["text"]))
        found = result(rig.run((JOBS, job), card=card, env=UNRECORDED | settings | {"ADVICE": remedy["text"]}))
        if remedy["results"] in TOLERANCES:
            assert found == pytest.approx(expected, rel=TOLERANCES[remedy["results"]]), wanted


@pytest.mark.parametrize(("job", "cap", "action"), INFERENCE_CASES, ids=[case[0] for case in INFERENCE_CASES])
def test_the_first_advice_lets_inference_finish(rig, job, cap, action):
    first = remedies_under(rig, (INFERENCE_JOBS, job), cap)[0]
    assert first["action"] == action, first["text"]
    follow(rig, (INFERENCE_JOBS, job), cap, first)


@pytest.mark.parametrize(
    ("path", "job", "cap", "wanted", "words"),
    [
        pytest.param(path, *case, id=f"{case[0]}-{case[2]}")
        for path, cases in ((JOBS, SPELLINGS), (INFERENCE_JOBS, INFERENCE_SPELLINGS))
        for case in cases
    ],
)
def test_each_spelling_works(rig, path, job, cap, wanted, words):
    remedy = next(it for it in remedies_under(rig, (path, job), cap) if name(it) == wanted)
    assert words in remedy["text"] and remedy["fits"] is not False
    follow(rig, (path, job), cap, remedy)


def test_a_kept_graph_that_cannot_be_read_is_not_blamed_on_native_code(rig):
    job = (JOBS, "summed_for_the_log")
    first = remedies_under(rig, job, 600)[0]
    assert "loss.item()" in first["text"]
    follow(rig, job, 600, first | {"results": "rounding"})


def test_a_metric_that_is_never_reset_is_told_so(rig):
    job = (INFERENCE_JOBS, "metric_never_reset")
    advice = remedies_under(rig, job, 2674)[0]["text"]
    # Its figure is then of each epoch, where it was of all so far.
    assert 0 < result(rig.run(job, env=UNRECORDED | {"RIG_CAP": 2674 * MIB, "ADVICE": advice})) < 1


@pytest.mark.parametrize(("job", "cap", "words"), NOT_FOR, ids=[case[0] for case in NOT_FOR])
def test_advice_is_not_given_on_a_likeness(rig, job, cap, words):
    texts = [it["text"] for it in remedies_under(rig, (INFERENCE_JOBS, job), cap)]
    assert texts and all(words not in text for text in texts), texts


def test_a_change_to_one_model_saves_nothing_of_another(rig):
    remedies = remedies_under(rig, (INFERENCE_JOBS, "model_beside_another"), 811)
    # The weights of `second` take 258 MiB, and those of `first` 453.
    assert 0 < next(it for it in remedies if name(it) == "offload_layers")["saves_bytes"] < 258 * MIB
    assert 129 * MIB <= next(it for it in remedies if name(it) == "half_weights")["saves_bytes"] < 258 * MIB


def test_pieces_of_a_prompt_are_never_combined_with_no_cache(rig):
    names = [name(it) for it in remedies_under(rig, (INFERENCE_JOBS, "perplexity"), 620)]
    assert {"no_cache", "pieces"} <= set(names), names
    assert not any("no_cache" in it and "pieces" in it for it in names), names


def test_an_evaluation_is_not_finished_as_a_training_pass_went(rig):
    first = remedies_under(rig, (JOBS, "validation"), 492)[0]
    assert first["peak_bytes"] + first["saves_bytes"] <= rig.run((JOBS, "validation")).peak * 1.05


def test_one_small_run_of_convolutions_brackets_a_larger_batch(rig):
    small, large = (rig.run((JOBS, "convnext"), batch) for batch in (2, 16))
    (found,) = json.loads(small.command("fit", "--json", "--batch", "2", "--predict", "16").stdout)["predictions"]
    assert found["least_tensor_bytes"] * 0.98 <= large.peak <= found["tensor_bytes"] * 1.02


def test_the_room_is_the_cap_however_little_was_used(rig):
    failed = rig.run((INFERENCE_JOBS, "similarities"), env={"RIG_CAP": 900 * MIB})
    assert "has room for 900 MiB under a cap" in " ".join(failed.text.split())


@pytest.mark.parametrize(
    ("job", "cap", "error"),
    [
        ("adapters", 727, 0.1),
        ("adapters_with_many_words", 2840, 0.05),
        ("vision_transformer", 3342, 0.05),
        ("translation", 1710, None),
    ],
)
def test_a_first_step_ends_under_the_printed_command(rig, job, cap, error):
    capped = {"RIG_CAP": cap * MIB}
    failed = rig.run((JOBS, job), env=capped)
    first = failed.failure["remedies"][0]
    assert first["basis"].startswith("A lower bound") and f"--fix={first['fix']} " in failed.text
    fixed = rig.run((JOBS, job), env=capped | {"GPUMEMTRACE_FIX": first["fix"]})
    assert fixed.status == 0, fixed.stderr
    # Nothing shows what a decoder will take until it has run.
    assert first["fits"] is (True if error else None)
    assert fixed.peak * (1 - (error or 1)) <= first["peak_bytes"] <= fixed.peak


def test_the_printed_command_recomputes_whole_models_where_those_were_priced(rig):
    job, capped = BLIND_JOBS / "train_cyclegan.py", {"RIG_CAP": 5211 * MIB}
    first = rig.run(job, env=capped).failure["remedies"][0]
    assert first["fix"] == "recompute:Generator"
    assert rig.run(job, env=capped | {"GPUMEMTRACE_FIX": first["fix"]}).status == 0


@pytest.mark.parametrize(
    ("job", "cap", "words", "old", "new"),
    [
        ("infer_video_decode", 9871, "decode_chunk_size from 14 to", "height=48,", "decode_chunk_size={}, height=48,"),
        ("infer_rerank", 10956, "predict() from 50 to", "batch_size=128", "batch_size={}"),
        ("train_perceptual_loss", 5857, "the batch size from 16 to", "BATCH_SIZE = 16", "BATCH_SIZE = {}"),
    ],
)
def test_the_batch_that_is_advised_first_lets_a_script_finish(rig, job, cap, words, old, new):
    path = BLIND_JOBS / f"{job}.py"
    remedies = remedies_under(rig, path, cap)
    assert words in remedies[0]["text"]
    # A frozen model in a loss needs its graph, and a loop's variable is no lasting name of a model.
    assert not any("no_grad" in it["text"] or "component" in it["text"] for it in remedies)
    batch = re.search(r"from \d+ to (\d+)", remedies[0]["text"])[1]
    edited = rig.script(path.read_text().replace(old, new.format(batch)))
    assert rig.run(edited, env=UNRECORDED | {"RIG_CAP": cap * MIB}).status == 0
