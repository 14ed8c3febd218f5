package readiness

// The reasons of a Service's condition. A speaker's problem has the speaker's reason instead.
const (
	Serving = "Serving"

	// The load balancer exists, and is not known to work.
	Starting           = "Starting"
	DeploymentMissing  = "DeploymentMissing"
	ElectionPending    = "ElectionPending"
	SpeakerUnreachable = "SpeakerUnreachable"
	NoHolder           = "NoHolder"
	TwoHolders         = "TwoHolders"
	Applying           = "Applying"
	StatusContested    = "StatusContested"

	// The request, or a part of it, is refused.
	InvalidRequest      = "InvalidRequest"
	NoPool              = "NoPool"
	NoAddress           = "NoAddress"
	AddressUnavailable  = "AddressUnavailable"
	NoEligibleNodes     = "NoEligibleNodes"
	UnknownLoadBalancer = "UnknownLoadBalancer"
	SharingRefused      = "SharingRefused"
	PortConflict        = "PortConflict"
	NotAdopted          = "NotAdopted"
	LimitReached        = "LimitReached"
	DeploymentFailed    = "DeploymentFailed"
)
