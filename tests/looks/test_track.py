from uvos_stream.looks.track import Evidence


def accumulate_evidence(likelihoods, threshold=0.5):
    evidence = Evidence(threshold)
    for likelihood in likelihoods:
        evidence.add(likelihood, 1 / 3)
    return evidence


def test_confirmed_track_remains_subject_after_likelihood_drops():
    evidence = accumulate_evidence([0.95] * 5 + [0.0] * 1000)
    assert evidence.is_enough(1005)
    assert evidence.presence >= 0.5


def test_single_high_likelihood_does_not_confirm_track():
    assert not accumulate_evidence([0.1] * 5 + [1.0] + [0.1] * 5).is_enough(11)


def test_single_observation_suffices_for_still_image_but_not_video():
    assert accumulate_evidence([0.6]).is_enough(1)
    assert not accumulate_evidence([0.6]).is_enough(10)
    assert accumulate_evidence([0.6] * 10).is_enough(10)


def test_threshold_controls_subject_selection():
    actual = [accumulate_evidence([0.6] * 10, threshold).is_enough(10) for threshold in (0.3, 0.8)]
    assert actual == [True, False]
    assert accumulate_evidence([0.35] * 10, 0.2).is_enough(10)
