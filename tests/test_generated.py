from hack import generated


def test_generated_files_are_current():
    for file, content in generated().items():
        assert file.read_text() == content, f"{file.name} is out of date: run `make generate`"
