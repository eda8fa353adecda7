import inspect
import json
import re
from pathlib import Path

import pytest
import torch_cleave

SCHEMAS = Path(__file__).parents[2] / "schemas"
CONFIG = {
    "devices": [{"device": "sim:0", "memory": "150KiB", "name": "größe 🙂"}, "sim:1=1MiB"],
    "objective": "throughput",
}


def commented(text):
    return "// note\n" + text.replace("{", "{ /* note */", 1)


SAVERS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "comments": lambda text: commented(text).encode(),
    "latin-1 comment": lambda text: "// Größe\n".encode("latin-1") + text.encode(),
    "utf-32-le": lambda text: text.encode("utf-32-le"),
    "sorted": lambda text: json.dumps(json.loads(text), sort_keys=True, separators=(",", ":")).encode(),
    "tabs": lambda text: json.dumps(json.loads(text), indent="\t").encode(),
    "floats": lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    "capitals": lambda text: re.sub(r'"(sim:\d|throughput|cpu)', lambda match: match[0].upper(), text).encode(),
}


def test_a_config_and_a_plan_mean_the_same_however_they_are_saved(cleave, net, tmp_path):
    request = ["plan", "net.pt", "--input", "4x128"]
    (tmp_path / "clean.json").write_text(json.dumps(CONFIG))
    clean = cleave(*request, "--config", "clean.json")
    path = tmp_path / "mes données.json"
    for name, saver in SAVERS.items():
        path.write_bytes(saver(json.dumps(CONFIG, indent=2, ensure_ascii=False)))
        assert cleave(*request, "--config", path) == clean, name
        path.write_bytes(saver(json.dumps(clean, indent=2, ensure_ascii=False)))
        again = cleave("plan", "net.pt", "--plan", path)
        assert json.loads(json.dumps(again).lower()) == json.loads(json.dumps(clean).lower()), name


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"devices": ["cpu", {"device": "cpu", "device": "sim:0"}]}', "config.devices[1] has the key 'device' twice"),
        (b'{"devices": [{"device": "cpu", "Memory": 1}]}', "config.devices[0] has the unknown key 'Memory'"),
        (b'{"stratgy": "auto"}', "the nearest is 'strategy'"),
        (b'{"devices": ["cpu",]}', "no comma before a closing bracket"),
        (b"# note\n{}", "comments that start with //"),
        (b"{'devices': []}", "straight double quotes"),
        ('{"stage_prefix": "é"}'.encode("cp1252"), "ill-formed UTF-8"),
        (b'{"devices": [{"device": "cpu", "memory": "8G"}]}', "1000s or in 1024s"),
        (b'{"max_memory": {"0": "8Gb"}}', "reads as bits"),
        (b'{"devices": [', "unexpected end of input"),
    ],
)
def test_a_slip_in_a_config_is_named_with_its_file(cleave, net, tmp_path, text, words):
    (tmp_path / "config.json").write_bytes(text)
    message = cleave.error("plan", "net.pt", "--input", "4x128", "--config", "config.json")
    assert "config.json" in message and words in message


def test_sizes_shapes_and_devices_are_read_as_people_type_them(cleave, net):
    clean = cleave("plan", "net.pt", "--input", "2x128", "--device", "sim:0=2621440")
    for shape, device in [
        ("2X128:Float32", "SIM:0= 2.5 mib"),
        ("(2, 128)", "Sim=2.62144e6"),
        ("[2,128]", " sim:0 = 2621.44 KB"),
        ("2 x 128 : torch.float", "sim:0=2621440.0"),
    ]:
        assert cleave("plan", "net.pt", "--input", shape, "--device", device) == clean


def validator(name):
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads((SCHEMAS / f"{name}.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_the_schemas_take_what_cleave_reads_and_writes(cleave, net, tmp_path):
    request = ["net.pt", "--input", "4x128"]
    profile = cleave("profile", *request, "--device", "cpu", "--device", "sim:0")
    devices = [{"device": "sim:0", "memory": "0.2 MB", "unsupported_ops": ["sigmoid"], "flops": 1e12}, "cpu"]
    config = {"$schema": "x", "devices": devices, "profile": profile, "advise": True, "links": [{"bandwidth": 1e9}]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = cleave("plan", *request, "--config", "config.json")
    for name, document in [("config", config), ("profile", profile), ("plan", plan)]:
        validator(name).validate(document)
        assert not validator(name).is_valid(document | {"device": []})
    optional = {"limits": {"max_batch": 1}, "frequency": {"forward": 2}, "cache": {"x": 1}, "donate": True}
    optional |= {"bounds": {"x": 1}, "homes": {"0.0.weight": "disk"}}
    optional["fetches"] = [{"node": "b", "starts_before": "a", "bytes": 1, "time": 1}]
    optional["cuts"] = {
        "shards": [
            {"weight": "w", "dim": 0, "pieces": 2, "readers": [{"node": "a", "rule": "row", "exact": "same bits"}]}
        ],
        "chunks": [
            {
                "rule": "batch",
                "exact": "same sums",
                "pieces": 2,
                "length": 3,
                "on_caller": False,
                "nodes": [{"node": "b", "dims": "x->x"}],
            }
        ],
    }
    whole = json.loads(torch_cleave.Plan.from_json(json.dumps(plan | optional)).to_json())
    validator("plan").validate(whole)
    assert set(validator("plan").schema["properties"]) == {"$schema", *whole}


def test_a_flag_goes_over_the_config_even_with_the_default_value_and_an_empty_one_does_not(cleave, net, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"devices": ["sim:0"], "strategy": "single", "in_flight": 3}))
    request = ["plan", "net.pt", "--input", "4x128", "--config", "config.json"]
    plan = cleave(*request, "--strategy", "AUTO", "--in-flight", "1")
    assert (plan["strategy"], plan["in_flight"]) == ("auto", 1)
    plan = cleave(*request, "--strategy", "")
    assert (plan["strategy"], plan["in_flight"]) == ("single", 3)


def test_python_plans_with_every_key_of_a_config_but_those_of_the_pass():
    keys = set(validator("config").schema["properties"]) - {"$schema", "format", "strict", "verbose"}
    assert keys == set(inspect.signature(torch_cleave.plan).parameters) - {
        "module",
        "example",
        "examples",
        "dynamic_shapes",
    }


def test_the_schema_of_a_config_has_the_keys_of_its_parser():
    table = (SCHEMAS.parent / "csrc/graph/options.h").read_text()
    parser = (SCHEMAS.parent / "csrc/frontend/config_json.cpp").read_text()
    schema = validator("config").schema
    assert set(re.findall(r'\.name = "(\w+)"', table)) == set(schema["properties"]) - {"$schema", "format", "methods"}
    assert set(re.findall(r'fields\.\w+\("(\w+)", device\.', parser)) == set(schema["$defs"]["device"]["properties"])
