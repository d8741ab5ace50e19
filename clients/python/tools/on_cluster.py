"""A pytest plugin for a server on Kubernetes. A test that asks for what no Pod has must fail."""

from __future__ import annotations

import pytest

NO_ROOT = "a container that is not root's cannot act as another user"
LACKS = {
    "test_each_call_of_a_life_shows_in_the_status": "a Pod cannot be paused",
    "test_a_log_has_the_exact_bytes_of_both_streams": "a Pod's log is one stream",
    "test_a_snapshot_is_an_image_until_it_is_removed": "images are each node's own",
    "test_an_archive_of_images_is_loaded_from_a_file": "images are each node's own",
    "test_each_workload_is_an_environment": "the node chooses the pause image",
    "test_inspects_own_check[test_exec_as_user]": NO_ROOT,
    "test_inspects_own_check[test_read_file_as_user]": NO_ROOT,
    "test_inspects_own_check[test_write_file_as_user]": NO_ROOT,
}


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.name in LACKS:
            item.add_marker(pytest.mark.xfail(reason=LACKS[item.name], strict=True))
