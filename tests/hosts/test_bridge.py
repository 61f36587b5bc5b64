from dataclasses import dataclass, make_dataclass
from enum import Enum
from types import MappingProxyType, SimpleNamespace

import pytest
from pydantic import SecretStr

from retinue import ApiKey, Bearer, StateError, StateRegistry
from retinue_hosts.bridge import ConfigBridge

ID = "foreground-agent"


@dataclass
class Config:
    provider: str = "openai"
    model: str = ""
    api_key: str | None = " old-key "
    base_url: str | None = "http://localhost:1/v1"


def mirrored(config, **options):
    bridge, registry = ConfigBridge(config, **options), StateRegistry()
    registry.add(bridge.state())
    return registry, bridge.mirror(registry)


def test_changes_are_mirrored_one_way_until_unsubscribed():
    config = Config()
    registry, unsubscribe = mirrored(config)
    assert registry.get(ID).auth == ApiKey("old-key") and registry.get(ID).model
    registry.update(ID, api_key="new-key-0123456789")
    assert config.api_key == "new-key-0123456789"
    registry.update(ID, "gemini:flash")
    assert config == Config("gemini", "flash", None, None)
    config.model = "the application's own"
    assert registry.get(ID).model == "flash"
    unsubscribe()
    registry.update(ID, "mock")
    assert config.provider == "gemini"


async def test_a_spawned_agent_uses_the_config_and_only_it_is_mirrored(team, server):
    config = {"provider": "anthropic", "apiKey": "its-key", "baseUrl": server.url("anthropic")}
    bridge = ConfigBridge(config)
    agent = bridge.spawn(team, instructions="Be brief.")
    server.script("Hello.")
    with bridge.mirror(team.registry):
        await agent.ask("Hi")
        agent.spawn().update("mock")
        agent.update(model="other", params={"stop": ["x"]})
    assert (agent.id, server.requests[0].key) == (ID, "its-key")
    assert (config["provider"], config["model"]) == ("anthropic", "other")
    assert config["params"] == {"stop": ["x"]}


def test_a_config_gets_no_secret_that_it_has_no_place_for():
    config = {"provider": "openai"}
    registry, _ = mirrored(config)
    registry.update(ID, api_key="secret", proxy_url="http://u:secret@localhost:1", model="m")
    assert config["model"] == "m" and "secret" not in repr(config)


def test_accessors_nested_names_enums_and_wrapped_secrets():
    vendor = Enum("Vendor", {"OPENAI": "openai", "GEMINI": "gemini"})

    class Legacy:
        auth_type = "bearer"

        def __init__(self):
            self.llm = SimpleNamespace(vendor=vendor.OPENAI)
            self.token = SecretStr("old")
            self.models = ["first"]

        def get_model(self):
            return self.models[-1]

        def set_model(self, model):
            self.models.append(model)

    config = Legacy()
    registry, _ = mirrored(config, runtime_id="mine", names={"provider": "llm.vendor"})
    assert registry.get("mine").auth == Bearer("old")
    registry.update("mine", "gemini:second", auth=Bearer("new"))
    assert (config.llm.vendor, config.models) == (vendor.GEMINI, ["first", "second"])
    assert config.token.get_secret_value() == "new"


def test_a_field_that_refuses_a_write_does_not_stop_the_rest(caplog):
    class Stubborn:
        provider = property(lambda self: "openai")
        api_key = "old-key"

    config = Stubborn()
    registry, _ = mirrored(config)
    assert registry.update(ID, "gemini").provider == "gemini"
    assert config.api_key is None and "refused provider" in caplog.text


@pytest.mark.parametrize(
    ("config", "names", "code"),
    [
        ({}, None, "provider.missing"),
        ({"provider": "opnai"}, None, "provider.invalid"),
        ({"provider": "openai", "auth_type": "oauth"}, None, "authType.invalid"),
        ({"provider": "openai", "auth_type": "bearer"}, None, "auth.token.missing"),
        (Config(), {"modle": "model"}, "update.unsupported"),
        (Config(), {"model": "llm.model"}, "config.invalid"),
        (MappingProxyType({"provider": "mock"}), None, "config.unwritable"),
        (make_dataclass("Frozen", ["provider"], frozen=True)("mock"), None, "config.unwritable"),
    ],
)
def test_a_faulty_config_is_refused(config, names, code):
    with pytest.raises(StateError) as raised:
        mirrored(config, names=names)
    assert raised.value.code == code
