SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA surefoot;
CREATE FUNCTION surefoot.claim_new_key(lock_id bigint, idle_limit text, a_tenant text, a_principal text, a_use_case text, a_key bytea) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    idle_limit := set_config('idle_in_transaction_session_timeout', idle_limit, true);
    IF NOT pg_try_advisory_xact_lock(lock_id) THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM surefoot.idempotency_keys
        WHERE tenant = a_tenant AND principal = a_principal
            AND use_case = a_use_case AND key_digest = a_key
    );
END
$$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.notes (
    id integer NOT NULL,
    title character varying NOT NULL
);
CREATE SEQUENCE public.notes_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.notes_id_seq OWNED BY public.notes.id;
CREATE UNLOGGED TABLE surefoot.counters (
    name text NOT NULL COLLATE pg_catalog."C",
    hits bigint NOT NULL,
    expires_at bigint NOT NULL
)
WITH (fillfactor='70');
CREATE TABLE surefoot.heartbeats (
    owner text NOT NULL,
    alive_until bigint NOT NULL
);
CREATE TABLE surefoot.idempotency_keys (
    tenant text NOT NULL COLLATE pg_catalog."C",
    principal text NOT NULL COLLATE pg_catalog."C",
    use_case text NOT NULL COLLATE pg_catalog."C",
    key_digest bytea NOT NULL,
    request_hash bytea NOT NULL,
    state text NOT NULL,
    owner text,
    lease_until bigint,
    status integer,
    response bytea,
    response_object text,
    created_at bigint NOT NULL,
    expires_at bigint NOT NULL
);
ALTER TABLE ONLY surefoot.idempotency_keys ALTER COLUMN response SET STORAGE EXTERNAL;
CREATE TABLE surefoot.operation_parts (
    operation text NOT NULL,
    number bigint NOT NULL,
    content bytea NOT NULL
);
ALTER TABLE ONLY surefoot.operation_parts ALTER COLUMN content SET STORAGE EXTERNAL;
CREATE TABLE surefoot.operation_signals (
    operation text NOT NULL,
    cancel bigint DEFAULT 0 NOT NULL,
    done bigint,
    total bigint,
    expires_at bigint NOT NULL
);
CREATE TABLE surefoot.operations (
    id text NOT NULL,
    name text NOT NULL,
    tenant text NOT NULL,
    principal text NOT NULL,
    status text NOT NULL,
    input bytea,
    items bigint,
    outcome bytea,
    attempts bigint DEFAULT 0 NOT NULL,
    worker text,
    lease_until bigint,
    due_at bigint,
    created_at bigint NOT NULL,
    expires_at bigint
);
CREATE TABLE surefoot.secret (
    id integer NOT NULL,
    root bytea NOT NULL,
    sealed boolean NOT NULL,
    CONSTRAINT secret_id_check CHECK ((id = 1))
);
CREATE TABLE surefoot.version (
    number integer NOT NULL
);
ALTER TABLE ONLY public.notes ALTER COLUMN id SET DEFAULT nextval('public.notes_id_seq'::regclass);
INSERT INTO public.notes VALUES (1, 'crème');
INSERT INTO public.notes VALUES (2, 'b');
INSERT INTO public.notes VALUES (3, 'c');
INSERT INTO public.notes VALUES (4, 'd');
INSERT INTO public.notes VALUES (5, 'e');
INSERT INTO public.notes VALUES (6, 'f');
INSERT INTO public.notes VALUES (7, 'h');
INSERT INTO public.notes VALUES (8, 'g');
INSERT INTO surefoot.counters VALUES ('{ba5158e6312c51a8438f52bf8fed6236}::60:29980692', 0, 1798841690991);
INSERT INTO surefoot.counters VALUES ('{bbb0f08cc62ca12ff58f54322cf86dbe}::60:29980692', 0, 1798841691024);
INSERT INTO surefoot.counters VALUES ('{52b66558f49772e60d9b1c4cccbaa20a}::60:29980692', 0, 1798841691038);
INSERT INTO surefoot.counters VALUES ('{dd97e498c8d0d056d719f1ac694b62f0}::60:29980692', 0, 1798841691047);
INSERT INTO surefoot.counters VALUES ('{c3ad743055f2640cf1970d84808e4fd6}::60:29980692', 0, 1798841691054);
INSERT INTO surefoot.counters VALUES ('{6ad213792d0e662df1581ee9fc371e50}::60:29980692', 0, 1798841691069);
INSERT INTO surefoot.counters VALUES ('{3792f1925a571263f7f78a1af94b58cc}::60:29980692', 0, 1798841691060);
INSERT INTO surefoot.counters VALUES ('{f12d88a2f71ebbc846ed7a32dea29081}::60:29980692', 0, 1798841691544);
INSERT INTO surefoot.counters VALUES ('{b8a44cb2fb682dffb282d98931509b86}::60:29980692', 0, 1798841691077);
INSERT INTO surefoot.counters VALUES ('{10b1b7a5a1b7ca6b7ce4004017a456f8:505beb3f0804a637c32d05aa2aea6ac0}::60:29980692', 35, 1798841690994);
INSERT INTO surefoot.counters VALUES ('{b046f7fcfca40438b5fb8395641868d3}::60:29980692', 0, 1798841691360);
INSERT INTO surefoot.idempotency_keys VALUES ('10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'POST /v1/notes', '\x89d86697acf3b88d7747ac2886609853d7fd331c932e4e1f5206b7c673524909', '\xfb3e5b44b737133edbbd943de3af808eec597dedc3784291621a6eb3c008c863', 'done', NULL, NULL, 201, '\x890d20db0ed01cb1b92cca85e19e5ce5405f3e8c5e6e2f39488b4f9aff9550f352a84e519a09f7841183c0434b7594697c869e482b6df6faf6b98a575c30cdfc7943d2e523b38b846a90c6260baf650eb78268ef1167cfec8c68851b877b06bd91e417841562e5b869ba8856aca73a11c1e8d88643027528e3502426da3989e689d420c342c99d9917601fd3d3916a92f6db92e5dbe4359526c366ffe717b8b601b29e116870333b8c1a25c749a391ef9478e86c01bb5f485cc17d29fee2140cae1b73ccac97cab22ebec246bfa8bcee5ecfc63b3fe0ab210383b8b56dede2', NULL, 1798841570001, 1798927970002);
INSERT INTO surefoot.idempotency_keys VALUES ('10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'POST /v1/notes', '\x9bfa8d0eaaf95b65ab296b3fca3f0b0600f360c39b57700430699ad2ae6c3837', '\xc1d925142d2b687273aff1fb07a76d46eba2745372f3cc8c1d20b958ec4a2d88', 'done', NULL, NULL, 201, '\xf22e810d52b9c5f3abed707f8fba74d792eec0e98aaccee860e1855719b026e3fcb696585b1016e1532168952c597285d4bc9f4bbbc7505e0b46c6f62e122c7d5e34a66eece8b9c9bf15cd5db474e040694df773bfc8e13ca8671de8baee6af143338a332a824dcdfaf9086067cd1518821def460b8a91b9bef5eda5787c8b62be322cc4bf47ee68200ab4f0dd29cea5c13d8f2fc72a1bc8570105be53a24d19afdb4b6d92e3d142fae6858fb6799f153ea3a123a12fbf71efa189c64666ae49f22d4320e2ecb7f09ae096699142ec0fb467727a1889647b6a58091e7f', NULL, 1798841570012, 1798927970012);
INSERT INTO surefoot.idempotency_keys VALUES ('10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'POST /v1/notes', '\x250e578b38919df8638270ec78476d1dbd6f9e9905427877f03ed0d44421098c', '\x8af0456bad97b9525e6a2857eb8c4c5ea4378e1192e255c2eda84a9a1ab13607', 'done', NULL, NULL, 201, NULL, 'surefoot-responses/499704/44f484dbb36d9b85a56e0ca63d7044e2', 1798841570020, 1798927970020);
INSERT INTO surefoot.idempotency_keys VALUES ('10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'POST /v1/forms', '\x322737e9fb0f495696024162ca7f09f5f92e1e6bdcd9090c325bd39d1582927d', '\xe8b1a04e9b7a7d395cc6aa9338b5a5b11be589593da4d0222bbb0bdc9d72e87f', 'done', NULL, NULL, 201, '\x91859d09e14a65482cdc818ccf29e22ffcc520f9d1ec52eddc0f61b8e9f3caa1ba4533e9356d34c8632904a8b20b767f7b9b495dbf8992f3b75afc690257c89da1ea4c7115459d300d5286d7e0fe277fe95993984bbf90c82e22ac2be2530734739c51dae962b322f586982a313bb1ca54e768e4bd349947d608681792b7abd1c6c0e508c4b3b8c74131bbddb11ec128e4e6297763f937ce999e1a68ca9a10264758d1a69f1586671b7790499e2a7728a3078dbb5edab8f617f655', NULL, 1798841570029, 1798927970029);
INSERT INTO surefoot.idempotency_keys VALUES ('10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'POST /v1/forms', '\x6a6eefedeb62590fda7261da51d6a376adb7aa09858111c8af5a24d1189f86b0', '\x516247b4db87a6c02a19a4034e33aa3b64bb446166c0916430bd21da4fb6f908', 'done', NULL, NULL, 201, '\xaad239eeabc15dd87e503e95a9df99c89db5f0473ce9e818b890cfa573010dc7e2279fa51114ef8d7a7cba8397a799290591052572b4597233b8c3781ee5d205d88252afaaf7753969830672b2b4c5229620b66b9bfcd513764dbb22c227ea8c7a969db603e191bb2e8a9756ad1c183f103fdb4f27f5d00f506727a80d5a7f292ff4ae5c23ac7c8338858f1ef8c413d595d916355b70f51a698b34795c1e21e6a1e0ff85f9336476c3d8460e7a73f7d0abf1ade31d0021017e700b', NULL, 1798841570035, 1798927970035);
INSERT INTO surefoot.idempotency_keys VALUES ('10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'POST /v1/regrets', '\xf2a7460784ea8426a87911716200b4524e15171b061f5970a6d8c919ecb0b7d1', '\xdf21596376f384a2ec5ea531623b466f65ec7043973b034214e74ee7b49b6585', 'done', NULL, NULL, 409, '\xe0c588aadc96f8e1eb54fd67643351e7f4a793ff1be42b790bfe2fbfb616cf8c44b2324de177ed23c0ab11f4a0281114d9f0480935735cedb2c2d8c978da3860041e339a2a8065f1681646fb4afac4bc6f8befedef4bf21b4967d992af4c1570e34135aea2a52bbc6f9347bb1d34aa8321a0eadfedee6d0d07472d53cd893ca34c35e0707f1462b92e2ae510b6f9d185cbd32581c147d91efecb5b6985126813f54e049761bf6445292e98faf6a3c6374a333333513c3afe9518edd4a386', NULL, 1798841570044, 1798927970044);
INSERT INTO surefoot.idempotency_keys VALUES ('10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'POST /v1/mails', '\x044eb21a94845da55a3cdb06c64aa94fc03f74ef1ec81820f4a222d8b4223c43', '\x56010bd2323bd0bcb481a949acc1ba6f03ab8076150e215f54be37a6738957b1', 'unknown', 'd2943b8d2326477c477fe3b0ba62df40', 1798841600050, NULL, NULL, NULL, 1798841570050, 1798927970050);
INSERT INTO surefoot.idempotency_keys VALUES ('10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'POST /v1/copies', '\x295edd4be2f510cd1c68a0c2176eca9ce9f36a9d6b18e9f1c9d6d30159f7afcd', '\x3ae2a3f7c964f24cfd90bb8868e316fe4d0a8ed1af37266bd46833c0d088101d', 'done', NULL, NULL, 202, '\x8685d0aa614703b1fda65cce0c319591d93648b972fe279df034322c031c493807835525d5673ef1bb942021cf454a0cf8fc890c9a38a0b890c358efa35de8a720c59fb19fd2624b35abb6ae3a579a8fbd5745720a9fa6cce6a7183d3765e15c1fc21f4443593181430731b5c5ba2fa87dd5419e4ae8fbaa49fe27ac737e8e0646371acbbff41069bf8e02320b2e3967ad5a7b6248c96e95ac32a5ec455e20d151d920b66ea8f4dc902e49641ec4668160225fcf29ae08afde0cef7618e488daef2d5d7fc1158e1ba4e50f370f0f6866aa9d86e775a01a100fcebaab6342cca9a022eaa1e926bf6a978e6c0d534d4b1fdaa885ebcfe5e970a721915e0b4e037156f423b9ce304e375ddfd28dad61b7208c59fdee43f044702ca70e5b0805c71fcf7820b62ebc3181581dcd25980188f589462b4689fe48410f093ed806010233c5029b', NULL, 1798841570066, 1798927970066);
INSERT INTO surefoot.idempotency_keys VALUES ('10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'POST /v1/imports', '\xd3aae3977d183e4d23b3ac54d0975ce685155ac975ccadd0ad33ad2f9fed1384', '\x0ecc60cd2a1342d4af3392eed7e1557ffc88b3f211010b8eb8cc2e9a90b52e03', 'done', NULL, NULL, 202, '\xc62a16d9ba3718fbe772224d581f4df74b65958d79f674250281598fe08fc3534f1381db3ea314d6f5ff405e2ae993687b8197a15fc248e5b7ab5f685770c384f8bdf6042ab599e7893e326976cdf13161c334799ede28ac59fd40f7b6ed0aeeb65a28826395171c1fa6c50cfd6a66b1a884c07101ce5c60b31f6a9dc09b000688b18222ac9c112db1918a453301e672a105e73039dd5a3306f1449133b8375c5521a41f0fac13fd2d4deccbc4ee29e3d2d916bae3442091ebb4e7e35b79ecb5567a10b4634a88fdf4c4d3cedd6300a218419a6030af7d146d596d3526f34029da3ba1f17934dcef9217f2e79ea2a4d04228de909726cc54308e1e9d6205b4f7a5470a7af49dda6c33ed9c0a495903d679866b73a638d4738ec3234c3f4b73106e2d6cb8aeec9e07cea17a13ab7857470c621be95a50ecf77d52ee60ee4cc9f09d949a', NULL, 1798841570074, 1798927970074);
INSERT INTO surefoot.idempotency_keys VALUES ('10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'POST /v1/copies', '\x829afad0a7a123fd6e3a07a41a01280e0c8571cee4f5826d92e308c9945e65b8', '\x2579acc628024a553b6ead8a49e938ea9a114d567307969c587663014810f348', 'done', NULL, NULL, 202, '\x38b383cb4b6d6191960540ca9eff035e52d5a51c8bf4525898de91ff995f0249bf37a0201f711710eb41190e45febbbf4d98afd9b3af4e8c85427ba125264903fbf26856334b563f75612c1e5db8bc5b53b84a306adb5965d7ba59adefa8c598184fa88b039a1c3b64a6632b09b620fe8ce15a7cb1aea6a12fc66c830b3f33ba55c12060e2e435fd8c336e2e7ae40dd4fd311e37488b909b46514c94c774c1710a3541e820dbb05b94e8b187d543bf7b479120e92820a9267c4d40178c7148a6016b5996ac7496f9f103221cfb06643ea77a50ac6abf025ede1d912d3de980700a80b168b4cc4777e4d75b57482c549f7712548acd498fe57e2e40dad8b1a09a5120196907e151f3b3822c12e902cc81921b3d12560cb71b59f729d580f98db4a68c9120aadc28c3d031a2fc42a46b0a6c886a6091cb3ef2e08d85cb4ea67a3fc98dc6', NULL, 1798841570354, 1798927970354);
INSERT INTO surefoot.operation_parts VALUES ('01MB9N04RR3K4VVSJBBRCMDTVF', 0, '\x70156380d8dd379a2234de7b5094fac4d25b0f0d73ae465b1c166803d010fcbdfa48c26a676c726c01bab8db0a29cd21158b0304270a55103caa717c940a5378c64ce6d013d3a89f7918b07a5a6bc2b207b6');
INSERT INTO surefoot.operation_parts VALUES ('01MB9N04RR3K4VVSJBBRCMDTVF', 1, '\x2ebd631f1aa3f7271adf72218b3928bca428f16413b40c133e4dbbf341af97ffb07cf7a627befb14a10a24484849e59809c2b49174b49c2601260acb8ad7fa5f9464614c10cbef43d5488d63d2e69e580f8036be608208d3c772b0a9ba9301b784dcaf31a5980353d18ab91964570fe0baf39c50c0fd4c46703f0cd61064b93c8bb43e63d20fa25f96d6028a0120e1c897d434d15097afe0de5e5bbfff6b3135bf09f796447cf0789ea8e73cb613334a');
INSERT INTO surefoot.operation_parts VALUES ('01MB9N04REMJ5FHM1DEM1ETP44', 0, '\x254372a152c0a65e6442e60b5f824a6efbee0b166d01e68390d1bd3ba48aeed1a562e6e1af');
INSERT INTO surefoot.operations VALUES ('01MB9N04RR3K4VVSJBBRCMDTVF', 'notes.import', '10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'FAILED', NULL, 2, '\xb7bad66683464d7580a08b7304a726d5db86d86cff744abce2cb84f6e31443ee46d6792c4d15ff27a63a94aa2b2ddded81b9302d00b2e7e4387c2e28f9aea6886cd7eb2d2d635b4f2d1efc16b789fdf86de6a0c67f9879ca30e56f84c5c30383e726089a7d11f00db528c8452604d7e0f5175ebddc9422f5cc4acc6e2a971a6c660317a7612415ea8e09fbf65ae61237ed066c6ab4446f8f2f99a0719440ff17aaee03015781d22b34ecad0beddaea70fd421a40', 1, NULL, NULL, NULL, 1798841570073, 1799446370137);
INSERT INTO surefoot.operations VALUES ('01MB9N04REMJ5FHM1DEM1ETP44', 'notes.copy', '10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'SUCCEEDED', NULL, NULL, '\xc260f65b912e5b86fef788457a377c9e764400c26a446a9501b25d4df7debe822712d20033bf7abf66df9dbb83116e5e249d01f67f2997b76929f101ecd7b070dc2e461d145c0125dec2b681b43dcbde02b400cb630a2dcdce7557b103a5a8dcc4d689a1117f42ad3555fa4386d49d03202f88f45deb25674e0dda9afa5bdfeea5a2588b24d45ad7efa14f24d6e0e79c5814fa2292f5945328dc730b90fb37e3d79cd322ef23a3a97807f327c30b2620288a9aa844d9603ef077dc', 1, NULL, NULL, NULL, 1798841570064, 1799446370138);
INSERT INTO surefoot.operations VALUES ('01MB9N051EF173M0BRF0NHJ6R2', 'notes.copy', '10b1b7a5a1b7ca6b7ce4004017a456f8', '505beb3f0804a637c32d05aa2aea6ac0', 'PENDING', '\x281cd87d69e0f41a3bd78d4a360692a43e76c12e772c0f5ceb043882201d3bf0adac55916835fe275a9b7b601505e527abcba94fe95becd2314559351cb0a61b3f29c372c442d5a85de2f6311c53b275ae11bc', NULL, NULL, 0, NULL, NULL, 1798841570353, 1798841570353, NULL);
INSERT INTO surefoot.secret VALUES (1, '\x9a7c8db5f17add65ba77e0976bd17a8a29f8063980a63b629f470d8ca5d32a023dd39598e0498322faf2ca5d3d5732e4ecd37dff386f0161393acc841e074a88e7778ae10325b4d0320fe849', true);
INSERT INTO surefoot.version VALUES (1);
SELECT pg_catalog.setval('public.notes_id_seq', 8, true);
ALTER TABLE ONLY public.notes
    ADD CONSTRAINT notes_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.counters
    ADD CONSTRAINT counters_pkey PRIMARY KEY (name);
ALTER TABLE ONLY surefoot.heartbeats
    ADD CONSTRAINT heartbeats_pkey PRIMARY KEY (owner);
ALTER TABLE ONLY surefoot.idempotency_keys
    ADD CONSTRAINT idempotency_scope UNIQUE (tenant, principal, use_case, key_digest);
ALTER TABLE ONLY surefoot.idempotency_keys REPLICA IDENTITY USING INDEX idempotency_scope;
ALTER TABLE ONLY surefoot.operation_parts
    ADD CONSTRAINT operation_parts_pkey PRIMARY KEY (operation, number);
ALTER TABLE ONLY surefoot.operation_signals
    ADD CONSTRAINT operation_signals_pkey PRIMARY KEY (operation);
ALTER TABLE ONLY surefoot.operations
    ADD CONSTRAINT operations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.secret
    ADD CONSTRAINT secret_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.version
    ADD CONSTRAINT version_pkey PRIMARY KEY (number);
CREATE INDEX counters_expiry ON surefoot.counters USING btree (expires_at);
CREATE INDEX idempotency_expiry ON surefoot.idempotency_keys USING btree (expires_at);
CREATE INDEX operations_due ON surefoot.operations USING btree (due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX operations_expiry ON surefoot.operations USING btree (expires_at) WHERE (expires_at IS NOT NULL);
CREATE INDEX operations_leased ON surefoot.operations USING btree (lease_until) WHERE (lease_until IS NOT NULL);
