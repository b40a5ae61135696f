#!/bin/sh
# Create the namespace once the server is up. Retention is how long a closed run can be audited.
set -u
namespace=${TEMPORAL_NAMESPACE:-default}

for _ in $(seq 90); do
    temporal workflow count --namespace "$namespace" >/dev/null 2>&1 && exit 0
    temporal operator namespace create --namespace "$namespace" --retention 720h
    sleep 2
done
echo "The namespace $namespace could not be created." >&2
exit 1
