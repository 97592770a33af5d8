#!/usr/bin/env bash
# Has Microsoft's parser for SQL Server 2012 read a request log of the stand-in server.
#   tests/tsql/run.sh REQUEST_LOG TOOL_DIRECTORY
# The parser and the .NET runtime are downloaded into TOOL_DIRECTORY. It needs micromamba and tests/tsql/requirements.txt.
set -euo pipefail
request_log=${1:?name the request log}
tool_directory=$(realpath -m "${2:?name a directory for the parser}")

# Microsoft publishes ScriptDom inside this wheel.
wheel='mssql-cli==1.0.0 --hash=sha256:edb3850ab8ffa077c64270f27263f6377fdb5bd5bb5c5b4990c5fb08f49627b6'
library=$tool_directory/wheel/mssqlcli/mssqltoolsservice/bin/Microsoft.SqlServer.TransactSql.ScriptDom.dll
if [[ ! -f $library ]]; then
    pip download --quiet --disable-pip-version-check --no-deps --platform manylinux1_x86_64 \
        --dest "$tool_directory" --requirement <(echo "$wheel")
    python3 -m zipfile --extract "$tool_directory"/mssql_cli-*.whl "$tool_directory/wheel"
fi
export DOTNET_ROOT=$tool_directory/dotnet/lib/dotnet DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1
[[ -d $DOTNET_ROOT ]] || micromamba create --quiet --yes --prefix "$tool_directory/dotnet" --channel conda-forge dotnet-runtime

python3 "$(dirname "$0")/check.py" "$library" "$request_log"
