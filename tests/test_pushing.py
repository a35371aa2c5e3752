"""Pushing to the Hub, against a stand-in for its client that has the real one's signatures."""

import fnmatch
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from helpers import files_of
from toy_family import toy_config

import ssd_jax
from ssd_jax import InputError, convert
from ssd_jax.storage.card import license_of
from ssd_jax.storage.licenses import header_fields

pytestmark = pytest.mark.usefixtures("shared_shapes")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The stand-in, whose repositories are folders in the working directory's hub/."""
    api = mock.create_autospec(huggingface_hub.HfApi, instance=True)

    is_private = {}

    def create_repo(repo_id, private, **_):
        is_private.setdefault(repo_id, private)
        return f"https://hub.invalid/{repo_id}"

    def list_repo_files(repo_id):
        home = Path("hub", repo_id)
        return [".gitattributes", *(str(x.relative_to(home)) for x in files_of(home))]

    def upload_folder(repo_id, folder_path, delete_patterns=None, **_):
        for pattern in delete_patterns or ():
            for name in fnmatch.filter(list_repo_files(repo_id), pattern):
                Path("hub", repo_id, name).unlink()
        shutil.copytree(folder_path, Path("hub", repo_id), dirs_exist_ok=True)

    def download(name, file):
        if not (path := Path("hub", name, file)).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("not there")
        return str(path)

    api.create_repo.side_effect, api.list_repo_files.side_effect = create_repo, list_repo_files
    api.repo_info.side_effect = lambda x: huggingface_hub.ModelInfo(id=x, private=is_private[x])
    api.upload_folder.side_effect = upload_folder
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return api


def card_of(repo_id):
    return huggingface_hub.ModelCard.load(Path("hub", repo_id, "README.md"))


def test_a_fine_tuned_models_card_names_its_base_model_and_licence(hub, toy_run, caplog):
    address = ssd_jax.load(toy_run).push_to_hub("lab/base", license="mit")
    assert address == "https://hub.invalid/lab/base" and not caplog.messages
    assert hub.create_repo.call_args.kwargs["private"] is True
    assert (card_of("lab/base").data.license, card_of("lab/base").data.base_model) == ("mit", None)

    tuned = ssd_jax.fit(toy_config(model={"init_from": "lab/base"}), "run")
    shutil.rmtree("hub/lab/base")  # the run remembers
    convert.main(["--model=run", "--push=lab/tuned", "--public"])
    card = card_of("lab/tuned")
    assert (card.data.base_model, card.data.license) == ("lab/base", "mit")
    assert "--import toy_family.py" in card.text
    assert hub.create_repo.call_args.kwargs["private"] is False
    assert ssd_jax.load("lab/tuned").generate(num_samples=2) == tuned.generate(num_samples=2)


def test_a_model_keeps_its_card_until_its_weights_change(hub, caplog):
    demo = ssd_jax.load("demo")
    demo.push_to_hub("lab/copy")
    demo.with_params(demo.params).push_to_hub("lab/changed")
    copy, changed = card_of("lab/copy"), card_of("lab/changed")
    assert copy.data.license == changed.data.license == "cc-by-sa-4.0"
    assert "E2E" in copy.text and "E2E" not in changed.text
    assert "| Base model | demo |" in changed.text
    demo.save("relicensed", license="mit")
    assert "The card's licence was cc-by-sa-4.0" in caplog.text


def test_a_local_base_model_stays_private_wherever_the_run_is_exported(hub, toy_run, monkeypatch):
    shutil.copytree(toy_run, "secret/base")
    ssd_jax.fit(toy_config(model={"init_from": "secret/base"}), run := Path("run").resolve())
    monkeypatch.chdir("run")
    ssd_jax.load(run).save("export")
    assert all("secret" not in Path("export", x).read_text() for x in ("README.md", "config.json"))


def test_a_model_on_the_hub_is_replaced_only_on_request(hub, toy_run, caplog):
    flags = [f"--model={toy_run}", "--push=lab/toy"]
    convert.main(flags)
    assert "names no licence" in caplog.text and card_of("lab/toy").data.license == "unknown"
    with pytest.raises(InputError, match="lab/toy has a model already"):
        convert.main([*flags, "--license=mit"])
    convert.main([*flags, "--license=mit", "--overwrite", "--output=kept"])
    assert hub.upload_folder.call_count == 2 and card_of("lab/toy").data.license == "mit"
    assert Path("kept/README.md").read_bytes() == Path("hub/lab/toy/README.md").read_bytes()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_private_push_is_never_published(hub, toy, overwrite):
    hub.create_repo("lab/open", private=False)
    with pytest.raises(InputError, match="lab/open is public"):
        toy.push_to_hub("lab/open", overwrite=overwrite)
    assert not Path("hub").exists()
    toy.push_to_hub("lab/open", private=False)
    assert Path("hub/lab/open/config.json").exists()


@pytest.mark.parametrize("name", ["README.md", "model.safetensors", "classifiers/pos/config.json"])
def test_no_file_on_the_hub_is_replaced_or_deleted_unasked(hub, toy, name):
    (theirs := Path("hub/lab/toy", name)).parent.mkdir(parents=True)
    for path in (theirs, notes := Path("hub/lab/toy/notes.txt")):
        path.write_text("mine")
    with pytest.raises(InputError, match=f"would replace {name}"):
        toy.push_to_hub("lab/toy")
    assert files_of(Path("hub")) == {theirs: b"mine", notes: b"mine"}
    toy.push_to_hub("lab/toy", overwrite=True)
    assert [path for path, x in files_of(Path("hub")).items() if x == b"mine"] == [notes]


def card_after_a_change(toy, header):
    toy.save("base")
    Path("base/README.md").write_text(f"---\n{header}\n---\nA model.")
    base = ssd_jax.load("base")
    base.with_params(base.params).save("changed")
    return huggingface_hub.ModelCard.load(Path("changed/README.md"))


@pytest.mark.parametrize("header", ["license: ", "license: other\nlicense_name: "])
def test_a_base_models_licence_stays_text(hub, toy, header):
    card = card_after_a_change(toy, header + '"<img src=x> | [a](b)\\n# Title"')
    assert "img" not in card.data.to_yaml()
    assert r" \<img src=x\> \| \[a\](b)\\n# Title |" in card.text


def test_a_licence_of_its_own_keeps_its_name_and_link(hub, toy):
    fields = {"license": "other", "license_name": "lab-1.0", "license_link": "https://a.invalid/l"}
    card = card_after_a_change(toy, "\n".join(f"{name}: {x}" for name, x in fields.items()))
    assert fields.items() < card.data.to_dict().items()
    ssd_jax.load("changed").save("relicensed", license="mit")
    assert "license_name" not in Path("relicensed/README.md").read_text()
    with pytest.raises(InputError, match="neither an identifier"):
        toy.save("bad", license="<b>mine</b>")


def test_a_link_to_the_base_models_own_file_still_leads_there():
    card = b"---\nlicense: other\nlicense_link: LICENSE\n---\n"
    link = header_fields(license_of(card, "lab/base"))["license_link"]
    assert link == "https://huggingface.co/lab/base/blob/main/LICENSE"


@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "Give --output FOLDER, or --push"),
        (["--output=a", "--public"], "go with --push"),
        (["--push=no-owner"], "the form owner/name"),
        (["--push=lab/toy"], "Can't push to lab/toy: 401 Unauthorized.*hf auth login"),
    ],
)
def test_a_push_that_fails_says_why(hub, toy_run, flags, message):
    hub.create_repo.side_effect = OSError("401 Unauthorized")
    with pytest.raises(InputError, match=message):
        convert.main([f"--model={toy_run}", *flags])
