"""The programs in `examples/` that use engines."""

import distil_ranker
import gan


def test_gan_resumed_at_other_zero_stage_learns_ring(tmp_path):
    gan.train_gan(tmp_path, steps=50, zero_stage=2)
    mean_radius, _ = gan.train_gan(tmp_path, steps=400)
    assert 0.6 < mean_radius < 1.4  # above 2 for an untrained generator


def test_distilled_student_reaches_teacher_auc(tmp_path):
    auc = distil_ranker.train_and_distil(tmp_path)
    assert auc["student"] > auc["teacher"] - 0.02 > 0.7
    assert (tmp_path / "tags" / "distilled").is_dir()
