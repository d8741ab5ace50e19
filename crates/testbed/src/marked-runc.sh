#!/bin/sh
# Stands for another OCI runtime: runc, with a mark in the environment of each container it makes.

previous=
for argument; do
    if [ "$previous" = --bundle ]; then
        sed -i 's|"env": *\[|&"OCI_RUNTIME=marked",|' "$argument/config.json"
    fi
    previous=$argument
done
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin:/usr/bin:/bin exec runc "$@"
