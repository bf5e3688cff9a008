"""What a study may say of a cell."""

from attacks import MODALITIES

is_broken, leaks = MODALITIES.build("images").is_broken, MODALITIES.build("images").leaks


def test_the_control_is_added_and_decides_the_verdicts(finished):
    control, cast, noised = finished[1]
    assert (control["labels"]["compressor"], control["labels"]["defence"]) == ("dense", "none")
    assert [row["verdict"] for row in finished[1]] == ["leaks", "leaks", "resisted this attack"]
    assert [row["messages"] for row in finished[1]] == [8] * 3
    assert cast["figures"]["epsilon"] is None
    assert noised["figures"]["privacy_unit"] == "client"
    assert noised["figures"]["leakage"]["mean"] < control["figures"]["leakage"]["mean"] - 10


def test_a_lucky_blur_is_no_break_and_a_noisy_likeness_is():
    def image(psnr, ssim, identified):
        baselines = {"baseline_psnr": 12, "baseline_ssim": 0.1}
        return {"images": [{"psnr": psnr, "ssim": ssim, "identified": identified, **baselines}]}

    assert not is_broken(image(17, 0.2, identified=False))
    assert not is_broken(image(13, 0.2, identified=True))
    assert is_broken(image(11, 0.5, identified=True))


def test_likenesses_that_labels_and_luck_explain_are_no_leak():
    def messages(matched, psnr=18, pool=500):
        image = {"psnr": psnr, "ssim": 0.2, "baseline_psnr": 12, "baseline_ssim": 0.1}
        images = [image | {"identified": at < matched} for at in range(48)]
        return [{"images": images[at : at + 4], "pool_size": pool} for at in range(0, 48, 4)]

    # At a chance of 13 in 513, four of 48 come 3.3% of the time, and five 0.7%.
    assert [leaks(messages(n), classes=10) for n in (0, 4, 5)] == [False, False, True]
    assert not leaks(messages(48, pool=0), classes=10)
    assert leaks(messages(1, psnr=30, pool=0), classes=10)
