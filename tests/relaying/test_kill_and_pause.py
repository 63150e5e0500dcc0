from tests.support import kill_and_pause


def test_each_committed_message_has_one_effect_in_key_order(url, tmp_path):
    kill_and_pause.run(url, tmp_path)
