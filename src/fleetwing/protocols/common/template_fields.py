"""The fields of a chat's body, in any protocol, that switch thinking or give its template variables."""

from collections.abc import Mapping
from typing import Any

from fleetwing.frontend.inputs import ChatOptions, Effort, resolve_effort
from fleetwing.protocols.common.validation import FieldError, JsonObject, agreed


class TemplateFields(JsonObject):
    """Our names for them, which `dialects.CONVERSATION` translates other servers' into."""

    reasoning_effort: Effort = "default"
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[Any] | None = None

    def _template_options(
        self,
        switch: Mapping[str, bool | None] | None = None,
        effort: Mapping[str, Effort | None] | None = None,
    ) -> ChatOptions:
        """The arguments are an API's own fields for the same, by their names."""
        ours = None if self.reasoning_effort == "default" else self.reasoning_effort
        thinks = agreed({**(switch or {}), "enable_thinking": self.enable_thinking})
        level = agreed({**(effort or {}), "reasoning_effort": ours})
        if ours == "none" and self.enable_thinking:
            raise FieldError("reasoning_effort", "is 'none', but enable_thinking is true; keep one")
        options, variables = ChatOptions(reasoning_effort=level), self.chat_template_kwargs
        if self.documents:
            variables = {"documents": self.documents, **(variables or {})}
        if variables is not None:
            options["chat_template_kwargs"] = variables
        if thinks is not None:
            options["enable_thinking"] = thinks
        return resolve_effort(options)
