from scheduler_svc.core.prediction.timing import Rate


def test_the_time_to_connect_does_not_rule_out_later_copies():
    rate = Rate(0.01)
    rate.observe_copy(64, 600)
    assert rate.ms(1000) <= 30


def test_a_slow_link_is_believed_and_later_doubted():
    rate = Rate(0.01)
    rate.observe_copy(10_000, 5000)
    assert rate.ms(1000) > 450
    for _ in range(50):
        rate.doubt()
    assert 10 <= rate.ms(1000) < 15
