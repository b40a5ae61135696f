"""Names that are stored in histories. Changing one strands runs in flight."""

WORKFLOW = "AgentWorkflow"
LIMITER_WORKFLOW = "OncewardRateLimiter"
TASK_QUEUE = "onceward"

# Every other activity is a tool call, named after its tool.
RESERVED_PREFIX = "onceward."
ASK_MODEL = "onceward.model"
SHRINK = "onceward.shrink"
REPLAN = "onceward.validate"
CHECK_DEADLINE = "onceward.deadline"
RECONCILE = "onceward.reconcile"
NOTIFY = "onceward.notify"
RESERVE = "onceward.reserve"
STORE = "onceward.store"
SURVEY = "onceward.survey"
PREDECESSOR = "onceward.predecessor"

TRANSCRIPT_QUERY = "onceward.transcript"
RULING_QUERY = "onceward.ruling"
STATE_QUERY = "onceward.state"
RECEIPT_QUERY = "onceward.receipt"
CLAIM_SIGNAL = "onceward.claim"
TO_PARENT_SIGNAL = "onceward.request"
TO_CHILD_SIGNAL = "onceward.reply"
RELAY_SIGNAL = "onceward.subagent"  # Format 1.

PENDING_MEMO = "pending:"
NOTE_MEMO = "note"
SEARCH_ATTRIBUTE = "OncewardApprovals"

ENCRYPTED = b"binary/encrypted"

READ_RESULT = "read_result"

# Failure types.
CLEAN_FAILURE = "NothingHappened"
AMBIGUOUS_FAILURE = "MayHaveHappened"
NOT_REGISTERED = "NotFoundError"  # The SDK's own.
MODEL_UNAVAILABLE = "ModelUnavailable"
