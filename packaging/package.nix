# For NixOS: services.postgresql.extensions = ps: [ (ps.callPackage ./packaging/package.nix { }) ];
{
  buildPgrxExtension,
  cargo-pgrx, # must be of the version that Cargo.toml gives for pgrx
  lib,
  postgresql,
}:
let
  crate = (lib.importTOML ../Cargo.toml).package;
in
buildPgrxExtension {
  inherit cargo-pgrx postgresql;
  inherit (crate) version;
  pname = crate.name;
  src = lib.cleanSource ../.;
  cargoLock.lockFile = ../Cargo.lock;
  doCheck = false; # the tests would install into the read-only store
}
