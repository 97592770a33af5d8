# Runs the SQL Server tests against Microsoft's container instead of the fake server. This has not been run yet.
name: SQL Server

on:
  workflow_dispatch:
  schedule:
    - cron: "0 3 * * 1"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        version: ["2019", "2022"]
    services:
      sqlserver:
        image: mcr.microsoft.com/mssql/server:${{ matrix.version }}-latest
        ports: ["1433:1433"]
        env:
          ACCEPT_EULA: "Y"
          MSSQL_PID: Developer
          MSSQL_AGENT_ENABLED: "true"
          MSSQL_SA_PASSWORD: Throwaway-Passw0rd
        # Capture needs SQL Server Agent, which starts after the server does.
        options: >-
          --health-cmd "test -s /var/opt/mssql/log/sqlagent.out"
          --health-interval 5s --health-retries 60
    env:
      NIGHTLOAD_TEST_SQLSERVER: sqlserver://sa:Throwaway-Passw0rd@localhost:1433?TrustServerCertificate=true
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds the released commits.
          fetch-depth: 0
      - run: sudo apt-get update && sudo apt-get install --yes postgresql pgbouncer mariadb-server-core mariadb-client-core
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: micromamba create --quiet --yes --prefix "$RUNNER_TEMP/postgres-18" --channel conda-forge postgresql=18
      - run: echo "NIGHTLOAD_TEST_PG18_BIN=$RUNNER_TEMP/postgres-18/bin" >> "$GITHUB_ENV"
      - run: micromamba create --quiet --yes --prefix "$RUNNER_TEMP/mysql" --channel conda-forge mysql-server=8.4
      - run: echo "NIGHTLOAD_TEST_MYSQL_BIN=$RUNNER_TEMP/mysql/bin" >> "$GITHUB_ENV"
      - run: python3 -m venv "$RUNNER_TEMP/python" && "$RUNNER_TEMP/python/bin/pip" install -r tests/clickhouse/requirements.txt
      - run: echo "NIGHTLOAD_TEST_PYTHON=$RUNNER_TEMP/python/bin/python" >> "$GITHUB_ENV"
      - run: cargo test --locked --no-fail-fast --test sqlserver --test suite -- --include-ignored
      - run: cargo bench --locked --bench sqlserver
