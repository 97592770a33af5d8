# Builds on Windows, runs the tests that need no server, and runs the loader as a service. This has not been run yet.
name: Windows

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: pwsh

jobs:
  test:
    runs-on: windows-latest
    timeout-minutes: 60
    env:
      # Git's Perl cannot build OpenSSL.
      OPENSSL_SRC_PERL: C:/Strawberry/perl/bin/perl.exe
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.100 --profile minimal && rustup default 1.100
      - run: cargo build --locked --features vendored-openssl
      - run: cargo test --locked --package nightload-core --package nightload-engine
      - run: cargo test --locked --package nightload-connectors --no-default-features --features sqlite,sqlserver --lib
      - name: Check that the C runtime is linked statically
        run: |
          $vswhere = "${env:ProgramFiles(x86)}/Microsoft Visual Studio/Installer/vswhere.exe"
          $dumpbin = & $vswhere -latest -find '**/Hostx64/x64/dumpbin.exe' | Select-Object -First 1
          $imports = & $dumpbin /dependents target/debug/nightload.exe
          if ($imports -match 'vcruntime|api-ms-win-crt') { throw "the C runtime is imported: $imports" }
      - run: target/debug/nightload.exe demo --dir "$env:RUNNER_TEMP/shop"
      - name: Load as a service, and stop it
        run: |
          $shop = "$env:RUNNER_TEMP\shop"
          $command = "$PWD\target\debug\nightload.exe service --every 1s -c $shop\nightload.toml --log-file $shop\log"
          New-Service -Name nightload -BinaryPathName $command | Start-Service
          $deadline = (Get-Date).AddMinutes(2)
          do {
            Start-Sleep -Seconds 1
            $runs = (target/debug/nightload.exe history --json -c "$shop\nightload.toml" | ConvertFrom-Json).runs
          } until ($runs.Count -gt 2 -or (Get-Date) -gt $deadline)
          Stop-Service nightload
          Get-Content "$shop\log"
          if ($runs.Count -le 2) { throw 'the service did not load' }
          if ((Get-CimInstance Win32_Service -Filter "Name = 'nightload'").ExitCode -ne 0) { throw 'the service failed' }
