"""What a model is told about the tool calls of a cancelled turn."""

UNKNOWN_OUTCOME_CONTENT = "The tool call was interrupted after it had started. It may have taken effect."
MISSING_RESULT_CONTENT = "The conversation was interrupted before this call had a result. It may have taken effect."
WITHHELD_RESULT_CONTENT = "The tool call finished after an interruption. Its result is not available."
DISCARD_NOTE = (
    "The conversation was interrupted afterwards, which discarded any message that this call published and any "
    "change that it made to the agent's state."
)
