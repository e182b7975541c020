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
SET default_tablespace = '';
SET default_table_access_method = heap;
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
CREATE FUNCTION surefoot.claim(lock_id bigint, idle_limit text, a_tenant text, a_principal text, a_use_case text, a_key bytea, OUT locked boolean, OUT stored surefoot.idempotency_keys) RETURNS record
    LANGUAGE plpgsql
    AS $$
BEGIN
    locked := pg_try_advisory_xact_lock(lock_id);
    idle_limit := set_config('idle_in_transaction_session_timeout', idle_limit, true);
    SELECT * INTO stored FROM surefoot.idempotency_keys
    WHERE tenant = a_tenant AND principal = a_principal
        AND use_case = a_use_case AND key_digest = a_key;
END
$$;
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
INSERT INTO public.notes VALUES (7, 'g');
INSERT INTO public.notes VALUES (8, 'h');
INSERT INTO surefoot.counters VALUES ('{69d529be20faa20deb69a7e5d1ab52ec}::60:29980655', 0, 1798839437583);
INSERT INTO surefoot.counters VALUES ('{76cd3539078c924870a5e291b710095f}::60:29980655', 0, 1798839437606);
INSERT INTO surefoot.counters VALUES ('{b0892e92687ccbe0d637415e0d61c600}::60:29980655', 0, 1798839437614);
INSERT INTO surefoot.counters VALUES ('{7ce1b724051a513bd6730344fcc87470}::60:29980655', 0, 1798839437622);
INSERT INTO surefoot.counters VALUES ('{cd4501da5888503e22313bb1f3e33543}::60:29980655', 0, 1798839437639);
INSERT INTO surefoot.counters VALUES ('{79e5b8db0630dc0e2df88caf15ae5d73}::60:29980655', 0, 1798839437629);
INSERT INTO surefoot.counters VALUES ('{8b894a1189bd5c2f1dd71b13a3b62bcf}::60:29980655', 0, 1798839437912);
INSERT INTO surefoot.counters VALUES ('{ede7c3fb19a67af8ba176dde65ce1b82}::60:29980655', 0, 1798839437647);
INSERT INTO surefoot.counters VALUES ('{1f85453ac7d7fca144734ca73a2d2758:8f1b0673404b9a70c59615a98861d9ae}::60:29980655', 34, 1798839437552);
INSERT INTO surefoot.counters VALUES ('{29320614458cd7e86ae8daa785bf0031}::60:29980655', 0, 1798839437829);
INSERT INTO surefoot.counters VALUES ('{419e38e233b22bf693b93b61e11f4149}::60:29980655', 0, 1798839437550);
INSERT INTO surefoot.idempotency_keys VALUES ('1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'POST /v1/notes', '\x9d716c8143176429bacebeae32d9ea9881cb1ef9cde861177705d715e07df36b', '\x0113e833fb3b46f0b1dd088b0b6f9db614ee61130873e07a75ce26e4424fe9d6', 'done', NULL, NULL, 201, '\xb64a3d04fdd308ca115d0b2181991d5fd82aac3caef9ae830ed741310252689ecde730183b4a3d54834cdac9cc8dcecbd43f70fb781dc395119d3b91f44260d11fb2a8c0236cec7540cd776948570ec274f0ba384cb8534496d739d19399c5828828d0d2ceba64315c71aad8a108a03f5ba829d7cc9d1914eb14d2b4bc2f82ed01f54154143535ecfc703620d3af4fb64dc70c23ca9b9eb51f312b1a1680bf6d27bb3346dcdd1697308c1d4c2fa4a0af94151ae5814aaf49e1c14c7f8d4cabd970100a1717028ea284373ccfb7dcbd0672b91e6bfc4feee64e741fe8b60912', NULL, 1798839316560, 1798925716560);
INSERT INTO surefoot.idempotency_keys VALUES ('1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'POST /v1/notes', '\xad00620995b66639b2e5a5aa80663f242575b7a9edd5a178bd8273c5eaee4505', '\x9c85eb81e0d17805df2f75e12ddfbe1647ad703d38f7784ef62b936142166675', 'done', NULL, NULL, 201, '\xf54f69b8733c8f913bf4526155ff677afceca4502e91e4ad0895246e77f3b8e64d3b1ecf7232f036974bbc1ad4451808233fe7b1e85fe75ed58d37f6d7edc35aad70daae8f0c4d1c4a9511b80f1dfd3ce9d2e0a70120281bf51b7e7e3c349add9bea7b5d8593772f4d5919e9b4dafb42072d02754878e704315b8a823ac7339148155bd0db10180340ad3ee310af4c1610ae031010b38441a221233d5bf06d9566b5371427c26f5a577dff90f97d39496d30394040a74865c40dcf1c9019b10b5b28e52ef7fbdfc5f71c2ad9cfd4a6112beffd771c9870d987ac3511c7', NULL, 1798839316571, 1798925716571);
INSERT INTO surefoot.idempotency_keys VALUES ('1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'POST /v1/notes', '\x1ae30c5147102c620efd3e481a01863f2376db5cab3593cb208f41e2073b5053', '\xe5cc28bcc8fdee333349e993b843c1513657c38054c63b6aa32d5bdaf52b4e18', 'done', NULL, NULL, 201, NULL, 'surefoot-responses/499703/ed05357785b129750518fe6370b84c40', 1798839316579, 1798925716579);
INSERT INTO surefoot.idempotency_keys VALUES ('1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'POST /v1/forms', '\x7395ab9218e607dc6e867e0c0bbafde0765d349cdeb8858b7c5413b58e2c5531', '\xfd823e27e7b57fe662a06d8cb88513cbad56ba7da41eb9c47e18b58e49762d77', 'done', NULL, NULL, 201, '\x566459e7daa6d786707f2817ea01a271b7d86925609cef3e71c0084664ec0012cb36a53014888a0692b6428d76d67a6499bc71558725703a4fc6b534848e504b60d6b4de166f5390d7630befff5b867fa424e59343d7603f93c45586c7bba3966787c6313d69277c36e2ba6ec585d40827ffae2d914ff2f94ad52d84476370c49c02c60081b9aea5b238f88adce1e7044acbdddac5ad4f66b79f02073847fbdb097a433524415f23be7d6819a2ae4fad44755ee15231ca7cc3bbe6', NULL, 1798839316594, 1798925716594);
INSERT INTO surefoot.idempotency_keys VALUES ('1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'POST /v1/forms', '\xa90b234e41f565bd8af929a16a93f834d395847f5427225e779434fa568d712c', '\xb460f6ec82e6ddec02e5dedae67c87c207ee67f3eb4d457a87a45dcd370e17ec', 'done', NULL, NULL, 201, '\x0014e2621e91cc644f08ef2a8c47ce04f5b436a384897624d822ab430d739682cfd1698547a427163f93da3b745d93785ce3b5def9a20ca1ddc9e6908703d8b68f8110a7237b8ae2ff9711b8d1603c1100183cf4e4e073f020bef3b3775cc3185c7741177d15844024a8c48ea7d474a824e4161e1fc5c90c0cf71d5d3e7eb473b17b3b2ab30c1622b90b53c3ec97ce6c86694d84221aa5f82ad95a6b4e2c30f270c1727aa1b173e0a4c6a6ece8e2813da0dc030530e6352b7cd51a', NULL, 1798839316603, 1798925716603);
INSERT INTO surefoot.idempotency_keys VALUES ('1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'POST /v1/regrets', '\x94b580a29c41898b81ce5bd2c45b80f2e13a5727c911e66721f9e572fe93b0e8', '\xc7d5fdd291d14f5d1866e2b9c44d5ee0dcb379c96e00a820c5c54eb571b0cbb3', 'done', NULL, NULL, 409, '\x9ab366709de27def714b435e6bc26ff67faefd52f1ab9ef0a2b72c1eb6bde68751bcff929871037332968a4cdd5dfef7de6f72f953d50a0be7b9ac399930c8501eb4979d7275a4f51921acb8e26cef2dea6c24c75a7e4b85901415e273f25459133be230686770b672939af18eef65456024e3e32968b2026db4ce904d03633f56a818c5ecd5a90b78f12196670048228fc9f6fbb66aadec9e46e1a28df4d4220dc0f8bf39ff3cb85418bba873251764b1ada1daa9d2adc0e399d7455902', NULL, 1798839316611, 1798925716611);
INSERT INTO surefoot.idempotency_keys VALUES ('1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'POST /v1/mails', '\xedb3c195719953f95cee5be0cd4a5ccc447f8c519843cfd38c8d6ffaa96bbcca', '\x57e92e9fe0d4be561478003b55b74214682bc2e424545d31d22332102f5d1bc7', 'unknown', '4a3d77100a865984726d34afc275531c', 1798839346617, NULL, NULL, NULL, 1798839316617, 1798925716617);
INSERT INTO surefoot.idempotency_keys VALUES ('1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'POST /v1/copies', '\xb3a99718199a4d5e41f6f98e467535304ea5ca385fab2f31de1353d301025015', '\x29c4e17cbebec1ca3d7efb1c022dd24c00e098a408ba76726db6e65f8ac6a737', 'done', NULL, NULL, 202, '\xfad8caab132139fb23bcce99fb2eca3a8b35fb1d9f8e23b10006d0a5fb01f8f3fb6e21af21e339da38129145d5552b7354f8e55d0cf80e3d287861120eb104bd5ac44b74ce42b05e6d320d9a0bd061056364c8c9c68d25a2e1bbdae58bc56679e3055573577a6ef60e593331b46c9a191c73dd0d4f36304099f3c49da0492d828b8ca765be67068b375bd0686e8978eb380079ebbfde185473336c6309b6553bad984c331e0bc66a69cca808816dfa7184908b4d859f2d454aeef816301ed90352dca81966a1626ba4c6b4285496574f12a04ded8d3f6448f08bd6d4fb73a1152fba971d0fd223c0a3886475ee7eebc9305dc274d5fdb35f9fe1acdf0d524991677af58c1d17380db905ee3f057b2d8a75c6ec111d6bfa2a80a479f5c420ac61b53f55b3b11dfce6ac405d568c1389fd694c077fbacc66e8e35e0248f5795ce5e1cc7f', NULL, 1798839316635, 1798925716635);
INSERT INTO surefoot.idempotency_keys VALUES ('1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'POST /v1/imports', '\xbf307fa69bb8e75601c41d14b823fe97946902d1007a0d3cda34c7773b962efb', '\x21204456d297187eece7c29b677ab8e1fecc18e2b2b86fe645048b0efe0179d7', 'done', NULL, NULL, 202, '\xbde2745660a7dd2e6633c6973e3f440f44842a174ff98b8c70c2008bea99cac238c587e1379aa57be6f90d66a81b371924c6af1ad0e1a2b1de8744245ec42a5ca7679bfef87f3e0a87976d2a10184550ba2d3615925b924e61c7e2743bbf9a040ce2d0484ac8bae6e9cec57a94ca232ee20b49baad89c5dbe1157d22b5c86579a6771dbd937cb062fe52fc1b05d648587b1ca7abc7b98eae2e688375dd23bab3a875a5cff618ae10981cc5484cf07d39bb8eb71eb86f198f38c78b669d5cc4f69bc6e224f8c2d1d1fb3661d47b5773b485198af68439e4e611cfab81af7e5ea1a3ed8b4e52e930c8e9241b3e9db859267d97aef1bac91cd1a5b3aeee09a737e653bde048c1ed6e83eab0b7f89dc14a01f99db390f9f53bb8162dd286d4a37a5d4869cea6737779eb41856b0d18ac645641ec5b56d10cf5de7cdc789a0ba57d42073543', NULL, 1798839316643, 1798925716643);
INSERT INTO surefoot.idempotency_keys VALUES ('1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'POST /v1/copies', '\x664be5f490c128f6f2f58f0a741a0dd7df44485347a7d31ce7761f551b966ee9', '\x1c51da0b1e28c9150b664255e982db477ff2211a2d752af4070d3950b49518f5', 'done', NULL, NULL, 202, '\x248834e1db27a3d61bde48af1926fbd55cbb0664d99f418ad73f968630d0a7a9446c4a7b33df1a7bd3b5cb6ebec1bb572fce580cda36bacc6c08ab476aad259f2c7feac572f02b743e34f1b3bc25887d88482a585a714b9a222550c5512951da2905e01fadae3a043baeda85c275fc441870438c37a5e17040c74627d09591e0844c9da8321b46c102be003ce0aba591e7db0496f4596a937f79edf9cd3659cfdad1ffc0897c37bf90493aabc72a17f44f71f2f62ec7787e6cb5f5f038762b76edefc596e267d9cc82389836c8cc53cc83dd61683ed2a8b0a387d15e8ad97ae7c9e3919eb41d8e0672165f68e5c01219f1dec9fb69a0d0c99cb339fda9d69baf37315f9502001442deb91c91640a07174041ed5beb9be9ef07f14a51c0d02ce89192fbc8d0ee465537ece0d102d51d744bbf6968dadc2f3786153e1d3db084fb32a149', NULL, 1798839316826, 1798925716826);
INSERT INTO surefoot.operation_parts VALUES ('01MB9JVC4R3H9Y2CMHKG4CBZRJ', 0, '\x8bcc9cd0d2e6f794b76df73dad3d81cff80afee61776429b58688fa25ae8c1466b9875f57a');
INSERT INTO surefoot.operation_parts VALUES ('01MB9JVC521KGV2YKNV3TRAYR7', 0, '\x180e9ad51d6329523e0fdcee880c789dd3efc1639563ef86eb2ca41be4a35b953f240ab130afda2326bbb888ac0d3aad7b771ca2f15b1dd3be2ecc976849c4a0a11c32b712431017b13dff3de0bda0966c74');
INSERT INTO surefoot.operation_parts VALUES ('01MB9JVC521KGV2YKNV3TRAYR7', 1, '\x5e36ba638a8b319559c793a393a08f63b7690c185effb567fad9320a2562c2510527d08afffbaa06e5010dfb6bcc27c495e092d1244fe7d0c4842c50315a43f030d564f692dac5c7878c1c1cfc89ad9d7f29391f7c45212ac8aeb73e83161701aa17d5ed6ae3f27a0e843d788e578b4b523670d3e5890254f068371cf29f8a723bc9b0cb94d11d2a9bc24c3c2beb49252e3190a449d74bf7184750e0af3666249085cb69967dacc3e64ac5011ff163c3');
INSERT INTO surefoot.operations VALUES ('01MB9JVC4R3H9Y2CMHKG4CBZRJ', 'notes.copy', '1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'SUCCEEDED', NULL, NULL, '\x2b8640fde2ed4b357ee0d468015cd33e0908708e63a7a94836d6f6f94c943633aa6cccce8072e02e7dab13395095478009ffeb201631e4aad9aabfed0281559ae347de963a870e7321777333218b8aa689b72358498410bb18cfb38f19bc4444d300f7b91af4d93d58e0491a1b4a655ac6939c7c7cc91429028dd5f82b3c2d3bb636576034bb85c26960b8cec0494e53408c5c1d3eb9b8b3110f0000e4e366094d6423c5ef1ac0795733cf4515137eb128e65ff68e0e9dcc34059c', 1, NULL, NULL, NULL, 1798839316634, 1799444116682);
INSERT INTO surefoot.operations VALUES ('01MB9JVC521KGV2YKNV3TRAYR7', 'notes.import', '1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'FAILED', NULL, 2, '\xd186b09eb561235978836f60239b9a6333c34396002593e32ed5e6debac81c1392a7097b17ee7eba0349b4208af094a54be9edce20da9732283f46c35a8e7ce6e8d272c855f70c3996af9c4b2875992265278e0a3edc458fe5b2847a547c66e09bda71044bbbafcf68d69094338de19c469b743e020071bf4a351a683c3e4ac705026988319dc26f266bb2fd4d874c23ce6997912d0eb7befa953baffdf9fac06867f449c4714b02d02bc6101b5b4700d3c7f899', 1, NULL, NULL, NULL, 1798839316643, 1799444116694);
INSERT INTO surefoot.operations VALUES ('01MB9JVCAQWB5EZ36JS0HZJFCV', 'notes.copy', '1f85453ac7d7fca144734ca73a2d2758', '8f1b0673404b9a70c59615a98861d9ae', 'PENDING', '\x48d3f798a6f081a0e377e5857b0567c3adb6e6fea0e268208434ec0c016441f25e2517870e8296378c60f654a68d4515b8e7283a79e386aa70c62f73b8ef4603bb2f4c399d9053458c9276ae75c980c5fbad2f', NULL, NULL, 0, NULL, NULL, 1798839316824, 1798839316824, NULL);
INSERT INTO surefoot.secret VALUES (1, '\xb4cbc91c35c3a347fac8e37a948cee5f6dc1c5295d45a0df57e8ddee7667396f5c2da9727e8c2436770ad8bd69df8fa286d34a05ec6134d6b136cf507ae2546bdeab61ab67f3bbbce5e01b2a', true);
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
